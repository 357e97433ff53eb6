# Programs written against 0.1.0, on today's library. The folder 0.1.0/ is a copy of that release's
# headers, its examples, and the code blocks of its docs, named by page and position. It is never
# edited: if one of these tests fails, the library has broken its users' programs.
function(unisono_add_compatibility_test name part)
  add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${PROJECT_BINARY_DIR} ${part} ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77
                       ENVIRONMENT "CC=${CMAKE_C_COMPILER};CXX=${CMAKE_CXX_COMPILER}")
endfunction()

foreach(part unchanged examples docs c_binary cxx_binary)
  unisono_add_compatibility_test(compatibility.${part} ${part})
endforeach()
unisono_add_compatibility_test(Long/compatibility.mpi mpi)
if(TARGET unisono_simulator)
  list(GET CUDAToolkit_INCLUDE_DIRS 0 cuda_headers)
  unisono_add_compatibility_test(compatibility.gpu_docs gpu_docs $<TARGET_FILE:unisono_simulator> ${cuda_headers})
  set_tests_properties(compatibility.gpu_docs PROPERTIES LABELS cuda)
endif()
