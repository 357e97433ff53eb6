# The GPU tests. They link a simulated libcuda.so.1, and find it only through LD_LIBRARY_PATH, so
# scripts/gpu-check can run the same program on the real driver.
set(simulator_folder ${CMAKE_CURRENT_BINARY_DIR}/simulator)
add_subdirectory(../doubles doubles)

set(example ${PROJECT_SOURCE_DIR}/examples/custom_kernel.cu)
add_custom_command(
  OUTPUT custom_kernel.ptx
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin ${CMAKE_CXX_COMPILER} -std=c++20 -ptx -arch=compute_80
          -I${PROJECT_SOURCE_DIR}/include ${example} -o custom_kernel.ptx
  DEPENDS ${example} ${PROJECT_SOURCE_DIR}/include/unisono/cuda_arguments.hpp VERBATIM)

unisono_add_executable(unisono_cuda_tests gpu.cc backends.cc backends_test.cc conformance_test.cc defaults_test.cc
  faults_test.cc kernels_test.cc nccl_test.cc nvshmem_test.cc results_test.cc simulator_test.cc
  custom_kernel.ptx)
list(JOIN UNISONO_CUDA_ARCHITECTURES , architectures)
target_compile_definitions(unisono_cuda_tests PRIVATE UNISONO_ARCHITECTURES=${architectures})
target_compile_options(unisono_cuda_tests PRIVATE -O0)
target_link_libraries(unisono_cuda_tests PRIVATE unisono_test_support unisono_objects unisono_simulator)
set_target_properties(unisono_cuda_tests PROPERTIES SKIP_BUILD_RPATH ON)

set(suites GpuSmoke GpuResults GpuKernels GpuFaults GpuSetUp GpuShipped GpuEachKernel GpuHalves
           GpuSymmetric Simulator)
set(doubles unisono_nccl_double unisono_nvshmem_double unisono_nvml_double)
if(TARGET unisono_nccl_double AND TARGET unisono_nvshmem_double AND TARGET unisono_nvml_double)
  list(APPEND suites GpuPlan GpuConformance GpuBackends GpuDefaults GpuSameBits GpuNccl GpuChoice GpuNvshmem)
else()
  set(doubles)
  add_test(NAME cuda.SuitesThatNeedVendorHeaders COMMAND sh -c "exit 77")
  set_tests_properties(cuda.SuitesThatNeedVendorHeaders PROPERTIES LABELS cuda SKIP_RETURN_CODE 77)
endif()

# GoogleTest succeeds when its filter matches nothing. Any further arguments are a launcher.
function(unisono_add_gpu_test name filter)
  add_test(NAME ${name} COMMAND ${ARGN} $<TARGET_FILE:unisono_cuda_tests> --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES LABELS cuda TIMEOUT 1200 FAIL_REGULAR_EXPRESSION "Running 0 tests"
                       ENVIRONMENT LD_LIBRARY_PATH=${simulator_folder})
endfunction()

# Interpreting the kernels on megabytes takes a minute.
set(long GpuConformance.CallsOfSeveralChunks/cuda_*)
foreach(suite IN LISTS suites)
  unisono_add_gpu_test(cuda.${suite} ${suite}.*-${long})
endforeach()
if(doubles)
  unisono_add_gpu_test(Long/cuda.GpuConformance ${long})

  if(UNISONO_NCCL_LAYER)
    target_sources(unisono_cuda_tests PRIVATE layer_test.cc)
    target_include_directories(unisono_cuda_tests SYSTEM PRIVATE ${UNISONO_NCCL_INCLUDE_DIR})
    unisono_add_gpu_test(cuda.GpuLayer.nccl GpuLayer.* $<TARGET_FILE:unisono_command> nccl)
    list(APPEND suites GpuLayer)
  endif()

  # A suite that is missing from the lists above would never run.
  list(JOIN suites ".*:" listed)
  unisono_add_gpu_test(cuda.EverySuiteIsListed -${listed}.*)
  set_tests_properties(cuda.EverySuiteIsListed PROPERTIES
                       FAIL_REGULAR_EXPRESSION "RUN" PASS_REGULAR_EXPRESSION "Running 0 tests")
endif()

# The files that scripts/gpu-check packs for a machine with GPUs.
set(packed COMPONENT gpu-check EXCLUDE_FROM_ALL)
install(TARGETS unisono_cuda_tests unisono_command DESTINATION . ${packed})
install(TARGETS unisono_simulator ${doubles} LIBRARY DESTINATION simulator ${packed})
if(UNISONO_NCCL_LAYER)
  install(TARGETS unisono ${UNISONO_NCCL_LAYER} LIBRARY DESTINATION . ${packed})
  install(TARGETS unisono_runtime_double LIBRARY DESTINATION simulator ${packed})
endif()
install(FILES ${PROJECT_SOURCE_DIR}/tests/python/frameworks/nccl_job.py ${CMAKE_CURRENT_BINARY_DIR}/custom_kernel.ptx DESTINATION . ${packed})
install(PROGRAMS ${PROJECT_SOURCE_DIR}/scripts/lib/run-gpu-check DESTINATION . RENAME gpu-check ${packed})
foreach(library fmt::fmt hwy::hwy)
  get_target_property(type ${library} TYPE)
  if(type STREQUAL SHARED_LIBRARY)
    install(IMPORTED_RUNTIME_ARTIFACTS ${library} LIBRARY DESTINATION . ${packed})
  endif()
endforeach()

# Not under a sanitizer: the `unisono` command loads the simulator at run time, and TSan mistakes
# the freeing of such a library's thread-local storage for a race.
if(doubles AND NOT UNISONO_SANITIZE)
  unisono_add_script(gpu_bench ${simulator_folder})
  unisono_add_script(gpu_check)
  unisono_add_script(mutants)
  unisono_add_script(codegen)

  unisono_add_executable(unisono_vendor_tests vendors_test.cc)
  target_include_directories(unisono_vendor_tests SYSTEM PRIVATE
    $<TARGET_PROPERTY:unisono_simulator,INTERFACE_INCLUDE_DIRECTORIES> ${UNISONO_NCCL_INCLUDE_DIR} ${NVSHMEM_INCLUDE_DIR})
  target_compile_definitions(unisono_vendor_tests PRIVATE UNISONO_SITE_PACKAGES="${NVSHMEM_INCLUDE_DIR}/../../..")
  target_compile_options(unisono_vendor_tests PRIVATE -O0)
  target_link_libraries(unisono_vendor_tests PRIVATE unisono_objects GTest::gmock_main)
  add_test(NAME cuda.GpuVendors COMMAND unisono_vendor_tests)
  set_tests_properties(cuda.GpuVendors scripts.gpu_bench scripts.gpu_check scripts.mutants
                       scripts.codegen PROPERTIES LABELS cuda)
endif()
