# A stand-in for libnccl.so.2, beside the simulated driver that it runs on.
if(NOT UNISONO_NCCL_INCLUDE_DIR)
  message(STATUS "nccl.h was not found, so the NCCL double is not built")
  return()
endif()

add_library(unisono_nccl_double SHARED area.cc communicators.cc connections.cc operations.cc transfers.cc
            unsimulated.cc ${PROJECT_SOURCE_DIR}/tools/reference/reference.cc)
set_property(SOURCE unsimulated.cc PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
unisono_configure(unisono_nccl_double)
# Without initial-exec, the loader frees a thread's thread-local variables from another thread, with
# synchronisation that TSan does not see.
target_compile_options(unisono_nccl_double PRIVATE -O1 -ftls-model=initial-exec)
target_include_directories(unisono_nccl_double PRIVATE ${PROJECT_SOURCE_DIR}/include
                           ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tools)
target_include_directories(unisono_nccl_double SYSTEM PRIVATE ${UNISONO_NCCL_INCLUDE_DIR})
target_link_libraries(unisono_nccl_double PRIVATE unisono_simulator Threads::Threads)
target_link_options(unisono_nccl_double PRIVATE LINKER:-z,nodelete)  # streams may hold its work
set_target_properties(unisono_nccl_double PROPERTIES OUTPUT_NAME nccl SOVERSION 2
                      LIBRARY_OUTPUT_DIRECTORY ${simulator_folder} UNITY_BUILD ON)
