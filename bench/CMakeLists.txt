# bench/race and the tests build the MPI programs once for each MPI. This target gives them our
# warnings, and a place among the compile commands that the linter reads.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX QUIET)
if(MPI_CXX_FOUND)
  add_library(unisono_mpi_programs OBJECT race.cc footprint.cc ../examples/with_mpi.cc)
  set_target_properties(unisono_mpi_programs PROPERTIES UNITY_BUILD OFF)
  unisono_configure(unisono_mpi_programs)
  target_link_libraries(unisono_mpi_programs PRIVATE unisono::unisono MPI::MPI_CXX)
endif()

if(UNISONO_HAS_CUDA)
  unisono_add_executable(unisono_gpu_race gpu_race.cc)
  target_link_libraries(unisono_gpu_race PRIVATE unisono_toolkit unisono_objects)
  target_include_directories(unisono_gpu_race SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_options(unisono_gpu_race PRIVATE -O1)
  install(TARGETS unisono_gpu_race DESTINATION . COMPONENT gpu-check EXCLUDE_FROM_ALL)
endif()

unisono_add_executable(unisono_recovery recovery.cc)
target_link_libraries(unisono_recovery PRIVATE unisono::unisono)

unisono_add_executable(unisono_lists lists.cc)
target_link_libraries(unisono_lists PRIVATE unisono::unisono)

unisono_add_executable(unisono_kernels kernels.cc)
target_link_libraries(unisono_kernels PRIVATE unisono_objects)

# bench/hosts builds this too.
add_library(unisono_delay_link OBJECT delay_link.cc)
unisono_configure(unisono_delay_link)
