# The tests link a simulated libcuda.so.1, and find it through LD_LIBRARY_PATH alone. So
# scripts/gpu-check runs the same program on the real driver.
set(CMAKE_UNITY_BUILD OFF)
set(simulator_folder ${CMAKE_CURRENT_BINARY_DIR}/simulator)

file(GLOB simulator_sources CONFIGURE_DEPENDS simulator/*.cc)
add_library(unisono_simulator SHARED ${simulator_sources})
unisono_configure(unisono_simulator)
target_compile_options(unisono_simulator PRIVATE -O1 -Wno-unknown-pragmas -U_FORTIFY_SOURCE)
target_include_directories(unisono_simulator PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE cccl_folders)
target_include_directories(unisono_simulator SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${cccl_folders})
target_link_libraries(unisono_simulator PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(unisono_simulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${simulator_folder})

add_subdirectory(nccl)
add_subdirectory(nvshmem)

unisono_nvcc(custom_kernel.cu ${CMAKE_CURRENT_BINARY_DIR}/custom_kernel.ptx -ptx -arch=compute_80)
unisono_add_executable(unisono_cuda_tests gpu.cc results_test.cc faults_test.cc
  backends.cc backends_test.cc conformance_test.cc nccl_test.cc nvshmem_test.cc
                       ${CMAKE_CURRENT_BINARY_DIR}/custom_kernel.ptx)
target_compile_options(unisono_cuda_tests PRIVATE -O0)
target_link_libraries(unisono_cuda_tests PRIVATE unisono_test_support unisono_objects unisono_simulator)
set_target_properties(unisono_cuda_tests PROPERTIES SKIP_BUILD_RPATH ON UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 16)

set(suites oneshot twoshot multimem GpuPlan GpuKernels GpuFaults GpuSetUp)
if(TARGET unisono_nccl_double AND TARGET unisono_nvshmem_double)
  list(APPEND suites GpuConformance GpuBackends GpuNccl GpuChoice GpuNvshmem)
endif()
if(TARGET unisono_nccl_double AND TARGET unisono_nvshmem_double AND NOT UNISONO_SANITIZE)
  # The command loads the simulator at run time, and TSan takes the freeing of such a library's
  # thread-local storage for a race.
  unisono_add_script(gpu_bench ${simulator_folder})
  set_tests_properties(scripts.gpu_bench PROPERTIES LABELS cuda)

  unisono_add_executable(unisono_vendor_tests vendors_test.cc)
  target_include_directories(unisono_vendor_tests SYSTEM PRIVATE
    ${CUDAToolkit_INCLUDE_DIRS} ${cccl_folders} ${UNISONO_NCCL_INCLUDE_DIR} ${NVSHMEM_INCLUDE_DIR})
  target_compile_definitions(unisono_vendor_tests PRIVATE UNISONO_SITE_PACKAGES="${NVSHMEM_INCLUDE_DIR}/../../..")
  target_link_libraries(unisono_vendor_tests PRIVATE unisono_objects GTest::gmock_main)
  add_test(NAME cuda.GpuVendors COMMAND unisono_vendor_tests)
  set_tests_properties(cuda.GpuVendors PROPERTIES LABELS cuda)
endif()
foreach(suite IN LISTS suites)
  add_test(NAME cuda.${suite} COMMAND unisono_cuda_tests --gtest_filter=*${suite}*)
  set_tests_properties(cuda.${suite} PROPERTIES LABELS cuda TIMEOUT 300
                       ENVIRONMENT LD_LIBRARY_PATH=${simulator_folder})
endforeach()

if(NOT UNISONO_SANITIZE)
  unisono_add_script(mutants "${CUDAToolkit_INCLUDE_DIRS}")
  unisono_add_script(codegen ${CUDAToolkit_NVCC_EXECUTABLE})
  set_tests_properties(scripts.mutants scripts.codegen PROPERTIES LABELS cuda)
endif()
