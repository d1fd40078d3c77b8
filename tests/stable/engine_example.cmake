# A user's program, added to the tests' build of the engine so that the library is compiled once.
add_executable(engine-example EXCLUDE_FROM_ALL "${CMAKE_CURRENT_LIST_DIR}/engine_example.cpp")
target_link_libraries(engine-example PRIVATE weightcast)
target_link_options(engine-example PRIVATE -fsanitize=address,undefined)  # That build's library needs them.
