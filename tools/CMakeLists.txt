# What the command shares with the tests, and what must be fast.
add_library(unisono_toolkit STATIC reference/reference.cc names.cc bench/measure.cc bench/workload.cc
                                   run/binding.cc run/children.cc trace/timeline.cc)
unisono_configure(unisono_toolkit)
target_include_directories(unisono_toolkit PUBLIC .)
target_link_libraries(unisono_toolkit PUBLIC unisono_objects PRIVATE nlohmann_json::nlohmann_json)

unisono_add_executable(unisono_command
  main.cc info.cc nccl.cc
  bench/command.cc bench/report.cc
  inspect/command.cc inspect/json.cc inspect/report.cc inspect/straggler.cc inspect/survey.cc
  inspect/table.cc inspect/verdict.cc inspect/wait_graph.cc trace/command.cc
  run/command.cc run/environment.cc run/job.cc run/relay.cc run/supervisor.cc)
target_link_libraries(unisono_command PRIVATE
  unisono_toolkit unisono_objects CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(unisono_command PRIVATE UNISONO_LIBRARY_FOLDER="${CMAKE_INSTALL_LIBDIR}")
# Nothing here is hot, and CLI11 takes long to optimise.
target_compile_options(unisono_command PRIVATE -O0)
set_target_properties(unisono_command PROPERTIES OUTPUT_NAME unisono UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 32)
