# Each example is built against the shared library, and run as a test that expects its output.
function(unisono_add_example name ranks output)
  unisono_add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE unisono::unisono)
  add_test(NAME examples.${name}
           COMMAND ${PROJECT_SOURCE_DIR}/tests/scripts/example.sh ${PROJECT_BINARY_DIR} ${name} ${ranks} ${output})
  set_tests_properties(examples.${name} PROPERTIES TIMEOUT 300)
endfunction()

unisono_add_example(hello 4 "sum of 4 ranks: 10")
unisono_add_example(threads 1 "end in 6: 200")
unisono_add_example(overlap 4 "mean gradient: 1.5")
unisono_add_example(ring 4 "heard from rank 2")
unisono_add_example(mismatch 4 "rank 2 passed 1022 elements, ranks 0, 1 and 3 passed 1024")
