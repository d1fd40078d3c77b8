cmake_minimum_required(VERSION 3.20)
project(consumer LANGUAGES CXX)

find_package(weightcast REQUIRED)
add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE weightcast::weightcast)
