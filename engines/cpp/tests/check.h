// A test harness of a few lines, so that the engine builds and tests with a compiler alone.
#pragma once

#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/error.h"

namespace weightcast::testing {

struct Test {
  const char* name;
  void (*run)();
};

inline std::vector<Test> tests;
inline std::vector<std::string> model_paths;  // from the command line

inline void check(bool passed, const char* claim, const char* file, int line) {
  if (!passed) throw std::logic_error(std::string(file) + ":" + std::to_string(line) + ": " + claim);
}

// Whether `work` throws an Error whose message holds `text`.
template <class Work>
bool refuses(Work work, std::string_view text) {
  try {
    work();
  } catch (const Error& error) {
    return std::string_view(error.what()).find(text) != std::string_view::npos;
  }
  return false;
}

inline std::vector<float> noise(size_t count, float scale = 1) {
  static std::mt19937 random(1);
  std::vector<float> values(count);
  for (float& value : values) value = scale * (float(random() % 2001) / 1000 - 1);
  return values;
}

}  // namespace weightcast::testing

#define TEST(name)                                                       \
  void name();                                                           \
  const bool name##_registered = (tests.push_back({#name, name}), true); \
  void name()
#define CHECK(...) check((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)
#define CHECK_REFUSED(expression, text) CHECK(refuses([&] { (void)(expression); }, text))
