include(CMakePackageConfigHelpers)

install(TARGETS unisono EXPORT unisono-targets)
install(TARGETS unisono_command ${UNISONO_NCCL_LAYER})
install(DIRECTORY include/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} PATTERN cuda_vendor.hpp EXCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/unisono)
install(EXPORT unisono-targets NAMESPACE unisono:: DESTINATION ${package_folder})
write_basic_package_version_file(unisono-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/unisono-config.cmake ${PROJECT_BINARY_DIR}/unisono-config-version.cmake
        DESTINATION ${package_folder})

# Relative to the file itself, so that the install can be moved.
file(RELATIVE_PATH pkg_config_includes
     ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/unisono.pc.in unisono.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/unisono.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
