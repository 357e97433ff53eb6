# The layer of `unisono nccl`, in two libraries. The first is preloaded into every process of a job, so
# it needs only libc, and loads the second at the first call of NCCL.
add_library(unisono_nccl SHARED entry_points.cc)
# Its dlsym must end in a tail call.
target_compile_options(unisono_nccl PRIVATE -O2 -fno-exceptions)
target_link_options(unisono_nccl PRIVATE LINKER:--as-needed)

add_library(unisono_nccl_layer SHARED calls.cc companion.cc creation.cc layer.cc real.cc rendezvous.cc)
target_link_libraries(unisono_nccl_layer PRIVATE unisono)
set_target_properties(unisono_nccl_layer PROPERTIES UNITY_BUILD ON)

foreach(target unisono_nccl unisono_nccl_layer)
  unisono_configure(${target})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_include_directories(${target} SYSTEM PRIVATE ${UNISONO_NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS}
                             ${CUDAToolkit_INCLUDE_DIRS}/cccl)
  target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)
endforeach()
