cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

find_package(unisono REQUIRED)
add_executable(hello hello.cc)
target_link_libraries(hello PRIVATE unisono::unisono)
