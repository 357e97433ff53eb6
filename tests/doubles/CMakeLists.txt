# Stand-ins for the CUDA driver and runtime, NCCL, NVSHMEM and NVML.
set(site_packages ${PROJECT_SOURCE_DIR}/build/site-packages)

file(GLOB_RECURSE simulator_sources CONFIGURE_DEPENDS simulator/*.cc)
add_library(unisono_simulator SHARED ${simulator_sources})
unisono_configure(unisono_simulator)
# Under AddressSanitizer, GCC 12 gives a maybe-uninitialized warning inside <regex>.
target_compile_options(unisono_simulator PRIVATE -O2 $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE cccl_folders)
target_include_directories(unisono_simulator SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${cccl_folders})
target_link_libraries(unisono_simulator PRIVATE Threads::Threads)
set_target_properties(unisono_simulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${simulator_folder})

add_subdirectory(nccl)
add_subdirectory(nvshmem)
if(NOT UNISONO_SANITIZE)
  add_subdirectory(runtime)
endif()

find_path(UNISONO_NVML_INCLUDE_DIR nvml.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${site_packages}/nvidia/cu13/include)
if(UNISONO_NVML_INCLUDE_DIR)
  add_library(unisono_nvml_double SHARED nvml.cc)
  unisono_configure(unisono_nvml_double)
  target_include_directories(unisono_nvml_double SYSTEM PRIVATE ${UNISONO_NVML_INCLUDE_DIR})
  target_link_libraries(unisono_nvml_double PRIVATE unisono_simulator)
  set_target_properties(unisono_nvml_double PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1
                        LIBRARY_OUTPUT_DIRECTORY ${simulator_folder})
endif()
