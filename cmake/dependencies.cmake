# What the library and the command need: the system's copy, or else a download.
include(FetchContent)
find_package(Threads REQUIRED)

function(unisono_download name repository tag)
  message(STATUS "${name} is not installed: downloading ${tag}")
  set(BUILD_SHARED_LIBS OFF)
  set(BUILD_TESTING OFF)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  foreach(setting IN LISTS ARGN)
    set(${setting} OFF CACHE BOOL "" FORCE)
  endforeach()
  # A SOURCE_SUBDIR with no project in it only downloads. Adding it by hand keeps it out of installs.
  FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag}
                       GIT_SHALLOW ON SOURCE_SUBDIR download-only)
  FetchContent_MakeAvailable(${name})
  add_subdirectory(${${name}_SOURCE_DIR} ${${name}_BINARY_DIR} EXCLUDE_FROM_ALL)
endfunction()

function(unisono_treat_as_system target)
  get_target_property(folders ${target} INTERFACE_INCLUDE_DIRECTORIES)
  set_target_properties(${target} PROPERTIES INTERFACE_SYSTEM_INCLUDE_DIRECTORIES "${folders}")
endfunction()

find_package(hwy 1.0.3 CONFIG QUIET)
if(NOT hwy_FOUND)
  unisono_download(hwy google/highway 1.2.0
    HWY_ENABLE_CONTRIB HWY_ENABLE_EXAMPLES HWY_ENABLE_INSTALL HWY_ENABLE_TESTS)
  unisono_treat_as_system(hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()

find_package(fmt 8 CONFIG QUIET)
if(NOT fmt_FOUND)
  unisono_download(fmt fmtlib/fmt 10.2.1 FMT_INSTALL)
  unisono_treat_as_system(fmt)
endif()

find_package(CLI11 2.1 CONFIG QUIET)
if(NOT CLI11_FOUND)
  unisono_download(cli11 CLIUtils/CLI11 v2.4.2)
  unisono_treat_as_system(CLI11)
endif()

find_package(nlohmann_json 3.10 CONFIG QUIET)
if(NOT nlohmann_json_FOUND)
  unisono_download(json nlohmann/json v3.11.3)
  unisono_treat_as_system(nlohmann_json)
endif()
