include(GoogleTest)
# GoogleTest takes longer to parse than most tests.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)


file(GLOB support_sources CONFIGURE_DEPENDS support/*.cc)
list(FILTER support_sources EXCLUDE REGEX _test.cc)
add_library(unisono_test_support OBJECT ${support_sources})
unisono_configure(unisono_test_support)
target_compile_options(unisono_test_support PRIVATE -O1)
target_include_directories(unisono_test_support PUBLIC .)
target_link_libraries(unisono_test_support PUBLIC unisono_toolkit GTest::gmock_main)

function(unisono_add_tests target)
  unisono_add_executable(${target} ${ARGN})
  # The tests spend their time in the library, and compile twice as fast like this.
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PRIVATE unisono_test_support unisono_objects)
  gtest_discover_tests(${target} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES TIMEOUT 300 ENVIRONMENT RC_PARAMS=seed=1)
endfunction()

file(GLOB test_sources CONFIGURE_DEPENDS */*_test.cc)
list(FILTER test_sources EXCLUDE REGEX "/cuda/[^/]*$|quiet_test.cc")
if(CMAKE_CROSSCOMPILING)
  set(test_sources reduce/kernels_test.cc api/conformance_test.cc)  # all that an emulator has time for
endif()
unisono_add_tests(unisono_tests ${test_sources})
target_link_libraries(unisono_tests PRIVATE rapidcheck)
set_source_files_properties(multihost/schedule_test.cc PROPERTIES COMPILE_OPTIONS -O1 SKIP_UNITY_BUILD_INCLUSION ON)

function(unisono_add_script name)
  add_test(NAME scripts.${name} COMMAND ${PROJECT_SOURCE_DIR}/tests/scripts/${name}.sh ${PROJECT_BINARY_DIR} ${ARGN})
  set_tests_properties(scripts.${name} PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77
                       ENVIRONMENT CXX=${CMAKE_CXX_COMPILER})
endfunction()

unisono_add_script(run)
unisono_add_script(bench)
unisono_add_script(nesting)

# A sanitizer allocates and makes system calls of its own, and must be linked into the program.
if(NOT UNISONO_SANITIZE)
  unisono_add_tests(unisono_quiet_tests shm/quiet_test.cc)
  unisono_add_script(configure)
  unisono_add_script(install)
  unisono_add_script(mpi)
  unisono_add_script(hosts)
  unisono_add_executable(unisono_steps bootstrap/steps.cc)
  target_link_libraries(unisono_steps PRIVATE unisono ${CMAKE_DL_LIBS})
  unisono_add_script(pmix)
  unisono_add_script(shm)
  unisono_add_script(models)
  unisono_add_script(docs)
  unisono_add_script(skips)

  # scripts/test-rdma runs this.
  unisono_add_executable(unisono_rdma_tests multihost/over_rdma.cc)
  target_compile_options(unisono_rdma_tests PRIVATE -O0)
  target_link_libraries(unisono_rdma_tests PRIVATE unisono_test_support unisono_objects)

  # scripts/fuzz builds this with clang. Here it gets our warnings, and the linter.
  add_library(unisono_fuzz_targets OBJECT fuzz/targets.cc)
  unisono_configure(unisono_fuzz_targets)
  target_compile_options(unisono_fuzz_targets PRIVATE -O0)
  target_link_libraries(unisono_fuzz_targets PRIVATE unisono_objects)
endif()

if(UNISONO_HAS_CUDA)
  add_subdirectory(cuda)
endif()
if(NOT UNISONO_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  unisono_add_script(abi ${CMAKE_C_COMPILER})
endif()
