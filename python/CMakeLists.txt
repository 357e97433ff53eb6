# The extension module, and what else goes into a wheel. pip drives this, through scikit-build-core.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS binding/*.cc)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOMINSIZE LTO ${sources})
unisono_configure(_core)
target_link_libraries(_core PRIVATE unisono::unisono)
set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN/lib UNITY_BUILD ON)

# A wheel cannot hold the links that a versioned library comes with.
set_property(TARGET unisono PROPERTY VERSION)
set_property(TARGET unisono PROPERTY SOVERSION)
install(TARGETS _core DESTINATION .)
install(TARGETS unisono ${UNISONO_NCCL_LAYER} DESTINATION lib)
install(TARGETS unisono_command DESTINATION ${SKBUILD_SCRIPTS_DIR})
# The PyTorch and JAX backends are compiled on the user's machine.
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include DESTINATION . PATTERN cuda_vendor.hpp EXCLUDE)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/ext/ DESTINATION _ext PATTERN nccl EXCLUDE)
