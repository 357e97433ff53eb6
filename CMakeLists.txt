cmake_minimum_required(VERSION 3.22)
project(unisono VERSION 0.0.1 LANGUAGES CXX
        DESCRIPTION "Fast, exact collective communication")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

option(BUILD_TESTING "Build the tests, the examples and the race against MPI" ${PROJECT_IS_TOP_LEVEL})
option(UNISONO_WERROR "Treat warnings as errors" OFF)
option(UNISONO_CUDA "Build the GPU backends, if nvcc is found" ON)
set(UNISONO_CUDA_ARCHITECTURES 80 90 100 CACHE STRING "GPUs to build for; the last also as PTX")
set(UNISONO_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")

include(GNUInstallDirs)
include(cmake/settings.cmake)
include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)

add_subdirectory(src)
add_subdirectory(tools)
if(BUILD_TESTING AND PROJECT_IS_TOP_LEVEL)
  enable_language(C)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
include(cmake/install.cmake)
