# What the library and the command need: the system's copy if it is new enough, or else a download.
include(FetchContent)
find_package(Threads REQUIRED)
# Never downloaded, so that it gets the system's security updates.
find_package(OpenSSL 1.1.1)
if(NOT OpenSSL_FOUND)
  message(FATAL_ERROR "Unisono needs OpenSSL 1.1.1 or later. Install libssl-dev, openssl-devel, or conda-forge's openssl")
endif()

# Sets <package>_FOUND, and says what it found.
macro(unisono_find package oldest)
  find_package(${package} ${oldest} CONFIG QUIET)
  if(${package}_FOUND)
    message(STATUS "Using the installed ${package} ${${package}_VERSION}")
  else()
    message(STATUS "No ${package} ${oldest} or later is installed")
  endif()
endmacro()

function(unisono_download name repository tag)
  string(TOUPPER ${name} variable)
  message(STATUS "Downloading ${repository} ${tag}, unless FETCHCONTENT_SOURCE_DIR_${variable} names a copy")
  set(BUILD_SHARED_LIBS OFF)
  set(BUILD_TESTING OFF)
  set(CMAKE_UNITY_BUILD OFF)  # Highway's sources include themselves, and cannot share a batch.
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

unisono_find(hwy 1.0.3)
if(NOT hwy_FOUND)
  unisono_download(hwy google/highway 1.2.0
    HWY_ENABLE_CONTRIB HWY_ENABLE_EXAMPLES HWY_ENABLE_INSTALL HWY_ENABLE_TESTS)
  unisono_treat_as_system(hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()

unisono_find(fmt 8.1)
if(NOT fmt_FOUND)
  unisono_download(fmt fmtlib/fmt 10.2.1 FMT_INSTALL)
  unisono_treat_as_system(fmt)
endif()

unisono_find(CLI11 2.1)
if(NOT CLI11_FOUND)
  unisono_download(cli11 CLIUtils/CLI11 v2.4.2)
  unisono_treat_as_system(CLI11)
endif()

unisono_find(nlohmann_json 3.10)
if(NOT nlohmann_json_FOUND)
  unisono_download(json nlohmann/json v3.11.3)
  unisono_treat_as_system(nlohmann_json)
endif()
