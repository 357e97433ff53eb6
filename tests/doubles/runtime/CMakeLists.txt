# A stand-in for the CUDA runtime, to be preloaded. Its file has a name of its own, so the real one loads
# too, and supplies the functions that nothing calls.
add_library(unisono_runtime_double MODULE devices.cc kernels.cc memory.cc streams.cc)
unisono_configure(unisono_runtime_double)
target_compile_options(unisono_runtime_double PRIVATE -O0)
target_link_libraries(unisono_runtime_double PRIVATE unisono_simulator)
file(CONFIGURE OUTPUT versions.map CONTENT "libcudart.so.${CUDAToolkit_VERSION_MAJOR} { global: *cuda[A-Z]*; local: *; };")
target_link_options(unisono_runtime_double PRIVATE LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/versions.map)
set_target_properties(unisono_runtime_double PROPERTIES OUTPUT_NAME cudart_double UNITY_BUILD ON
                      LIBRARY_OUTPUT_DIRECTORY ${simulator_folder})
