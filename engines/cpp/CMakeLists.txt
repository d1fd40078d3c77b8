cmake_minimum_required(VERSION 3.20)
project(weightcast-engine LANGUAGES CXX)
include(GNUInstallDirs)

option(WEIGHTCAST_CHECKED "Build the tests too, all with warnings as errors and under ASan and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT WEIGHTCAST_CHECKED)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wno-unknown-pragmas)
if(WEIGHTCAST_CHECKED)
  add_compile_options(-Werror -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
endif()

find_package(Threads REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(weightcast ${sources})
target_compile_features(weightcast PUBLIC cxx_std_20)
# A program may include <weightcast/engine.h> or "engine.h".
foreach(folder IN ITEMS "" /weightcast)
  target_include_directories(weightcast PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include${folder}>
                                               $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}${folder}>)
endforeach()
target_include_directories(weightcast PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/src>)
set_target_properties(weightcast PROPERTIES POSITION_INDEPENDENT_CODE ON)
add_library(weightcast::weightcast ALIAS weightcast)
if(WEIGHTCAST_CHECKED)
  target_link_options(weightcast PUBLIC -fsanitize=address,undefined)
endif()
target_link_libraries(weightcast PUBLIC Threads::Threads)

# Each of these defines the same private names for its own instruction set.
file(GLOB simd src/cpu/simd/*.cpp)
set_source_files_properties(${simd} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(weightcast-engine cli/main.cpp cli/arguments.cpp)
target_link_libraries(weightcast-engine PRIVATE weightcast)

install(TARGETS weightcast-engine)
install(TARGETS weightcast EXPORT weightcast-targets)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT weightcast-targets NAMESPACE weightcast:: DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/weightcast)
install(FILES cmake/weightcast-config.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/weightcast)

file(GLOB tests CONFIGURE_DEPENDS tests/*.cpp)
add_executable(engine-tests EXCLUDE_FROM_ALL ${tests})
target_link_libraries(engine-tests PRIVATE weightcast)
if(WEIGHTCAST_CHECKED)
  set_target_properties(engine-tests PROPERTIES EXCLUDE_FROM_ALL OFF)
  enable_testing()
  add_test(NAME engine-tests COMMAND engine-tests)
endif()
