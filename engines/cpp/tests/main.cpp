// engine-tests [MODEL.yalm ...]: the tests of whole files run on the small models given. The Python suite makes some.

#include <iostream>

#include "check.h"

int main(int argc, char** argv) {
  using namespace weightcast::testing;
  model_paths.assign(argv + 1, argv + argc);
  int failures = 0;
  for (const Test& test : tests) {
    try {
      test.run();
    } catch (const std::exception& error) {
      std::cout << "FAILED " << test.name << ": " << error.what() << '\n';
      ++failures;
    }
  }
  std::cout << tests.size() << " tests, " << model_paths.size() << " models, " << failures << " failures\n";
  return failures != 0;
}
