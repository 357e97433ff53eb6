# The objects are linked into the shared library, and also into the command and the tests, which use
# its private parts.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
if(UNISONO_HAS_CUDA)
  list(FILTER sources EXCLUDE REGEX cuda/absent.cc)
else()
  list(FILTER sources EXCLUDE REGEX "cuda/(driver|backend|nccl|nvshmem)/")
endif()
if(UNISONO_HAS_UCX)
  list(FILTER sources EXCLUDE REGEX transport/no_ucx.cc)
else()
  list(FILTER sources EXCLUDE REGEX transport/ucx_)
endif()
add_library(unisono_objects OBJECT ${sources})
unisono_configure(unisono_objects)
# Lets one exported function inline another.
target_compile_options(unisono_objects PRIVATE -fno-semantic-interposition)
target_compile_definitions(unisono_objects PRIVATE UNISONO_VERSION="${PROJECT_VERSION}")
target_include_directories(unisono_objects PUBLIC ${PROJECT_SOURCE_DIR}/include .)
target_link_libraries(unisono_objects PUBLIC fmt::fmt hwy::hwy OpenSSL::SSL Threads::Threads ${CMAKE_DL_LIBS})
if(UNISONO_HAS_UCX)
  target_include_directories(unisono_objects SYSTEM PRIVATE ${UNISONO_UCX_INCLUDE_DIR})
else()
  target_compile_definitions(unisono_objects PRIVATE UNISONO_WHY_NO_UCX="${UNISONO_WHY_NO_UCX}")
endif()
if(NOT UNISONO_HAS_CUDA)
  target_compile_definitions(unisono_objects PRIVATE UNISONO_WHY_NO_CUDA="${UNISONO_WHY_NO_CUDA}")
endif()

# GCC inlines less in a large batch, so a small call's speed would depend on what shares theirs.
set_property(SOURCE shm/algo/one_shot.cc shm/algo/planned.cc shm/team.cc PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)

# At -O3, GCC makes a copy of each kernel for every path through it, and gains nothing.
set_property(SOURCE reduce/kernels.cc APPEND PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
set_property(SOURCE reduce/kernels.cc PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
if(UNISONO_SANITIZE MATCHES address)
  # Tracking the scope of each vector temporary would take minutes to compile.
  set_property(SOURCE reduce/kernels.cc APPEND PROPERTY
               COMPILE_OPTIONS -fno-sanitize-address-use-after-scope)
endif()

if(UNISONO_HAS_CUDA)
  set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
  unisono_add_fatbin(cuda/kernels/kernels.cu ${fatbin})
  list(GET UNISONO_CUDA_ARCHITECTURES 0 oldest)
  string(REGEX MATCH "[0-9]+" oldest ${oldest})
  set_source_files_properties(cuda/driver/topology.cc PROPERTIES
    COMPILE_DEFINITIONS UNISONO_OLDEST_GPU=${oldest} SKIP_UNITY_BUILD_INCLUSION ON)
  target_include_directories(unisono_objects SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  set_source_files_properties(cuda/driver/fatbin.cc PROPERTIES
    OBJECT_DEPENDS ${fatbin} COMPILE_DEFINITIONS UNISONO_FATBIN="${fatbin}" SKIP_UNITY_BUILD_INCLUSION ON)
endif()

add_library(unisono SHARED)
add_library(unisono::unisono ALIAS unisono)
unisono_configure(unisono)
target_link_libraries(unisono PRIVATE $<BUILD_INTERFACE:unisono_objects> PUBLIC Threads::Threads)
target_compile_features(unisono INTERFACE cxx_std_20)
target_include_directories(unisono INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# It may have threads and a fork handler, so it must stay loaded.
target_link_options(unisono PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete)
set_target_properties(unisono PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
