# Each example is built against the shared library, and run as a test that expects its output.
function(unisono_add_example source ranks output)
  get_filename_component(name ${source} NAME_WE)
  unisono_add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE unisono::unisono)
  add_test(NAME examples.${name}
           COMMAND ${PROJECT_SOURCE_DIR}/tests/scripts/example.sh ${PROJECT_BINARY_DIR} ${name} ${ranks} ${output})
  set_tests_properties(examples.${name} PROPERTIES TIMEOUT 300)
endfunction()

unisono_add_example(hello.cc 4 "sum of 4 ranks: 10")
unisono_add_example(threads.cc 1 "end in 6: 200")
unisono_add_example(overlap.cc 4 "mean gradient: 1.5")
unisono_add_example(ring.cc 4 "heard from rank 2")
unisono_add_example(mismatch.cc 4 "rank 2 passed 1022 elements, ranks 0, 1 and 3 passed 1024")
unisono_add_example(tensor_parallel.cc 4 "4 ranks match the unsharded layer")
unisono_add_example(halo.cc 4 "4 strips match the whole plate")
unisono_add_example(mesh.cc 2 "4 devices hold the right product")
unisono_add_example(in_c.c 4 "pi is 3.14159")
