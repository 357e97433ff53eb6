# The oldest compilers that build the library, and what some of them need.
if((CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11) OR
   (CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16))
  message(FATAL_ERROR
    "Unisono needs GCC 11 or Clang 16, or later, and ${CMAKE_CXX_COMPILER} is version "
    "${CMAKE_CXX_COMPILER_VERSION}. Set CXX to a newer compiler, and configure in an empty folder")
endif()

# The std::stable_sort of libstdc++ 12 calls a deprecated function, and Clang 19 reports that. Reading
# <algorithm> first, with the warning off, silences it there and leaves it on for our own code.
set(UNISONO_COMPILER_WORKAROUNDS)
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  include(CheckCXXSourceCompiles)
  include(CMakePushCheckState)
  cmake_push_check_state(RESET)
  set(CMAKE_REQUIRED_FLAGS -Werror=deprecated-declarations)
  check_cxx_source_compiles([[
    #include <algorithm>
    int main() { int keys[] = {1, 0}; std::stable_sort(keys, keys + 2); }]] UNISONO_STABLE_SORT_IS_QUIET)
  cmake_pop_check_state()
  if(NOT UNISONO_STABLE_SORT_IS_QUIET)
    file(CONFIGURE OUTPUT quiet_algorithm.hpp CONTENT [[
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
#include <algorithm>
#pragma clang diagnostic pop
]])
    set(UNISONO_COMPILER_WORKAROUNDS
        $<$<COMPILE_LANGUAGE:CXX>:-include${PROJECT_BINARY_DIR}/quiet_algorithm.hpp>)
  endif()
endif()
