# A stand-in for libnvshmem_host.so.3, beside the simulated driver that it runs on.
find_path(NVSHMEM_INCLUDE_DIR nvshmem_host.h
          HINTS ${site_packages}/nvidia/nvshmem/include)
if(NOT NVSHMEM_INCLUDE_DIR)
  message(STATUS "No NVSHMEM headers, so no stand-in for its library. scripts/test installs them")
  return()
endif()

add_library(unisono_nvshmem_double SHARED collectives.cc heap.cc job.cc teams.cc transfers.cc
            ${PROJECT_SOURCE_DIR}/tools/reference/reference.cc)
unisono_configure(unisono_nvshmem_double)
target_compile_options(unisono_nvshmem_double PRIVATE -O1)
target_include_directories(unisono_nvshmem_double PRIVATE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tools)
target_include_directories(unisono_nvshmem_double SYSTEM PRIVATE ${NVSHMEM_INCLUDE_DIR})
target_link_libraries(unisono_nvshmem_double PRIVATE unisono_simulator Threads::Threads)
# Streams and graphs may hold the double's code after dlclose.
target_link_options(unisono_nvshmem_double PRIVATE LINKER:-z,nodelete)
set_target_properties(unisono_nvshmem_double PROPERTIES OUTPUT_NAME nvshmem_host SOVERSION 3
                      LIBRARY_OUTPUT_DIRECTORY ${simulator_folder} UNITY_BUILD ON)
