#include "weightcast/sampler.h"

#include <cmath>

#include "check.h"

namespace weightcast::testing {

bool draws(double temperature, double top_p, std::vector<double> expected) {
  constexpr int kDraws = 4000;
  const std::vector<float> logits = {std::log(0.1f), std::log(0.6f), std::log(0.3f)};
  Sampler sampler(temperature, top_p, 7);
  for (int i = 0; i < kDraws; ++i) expected[size_t(sampler.sample(logits))] -= 1.0 / kDraws;
  return std::abs(expected[0]) + std::abs(expected[1]) + std::abs(expected[2]) < 0.04;
}

TEST(sampling_follows_temperature_and_top_p) {
  CHECK(draws(0, 1, {0, 1, 0}) && draws(1, 0.5, {0, 1, 0}));
  CHECK(draws(1, 1, {0.1, 0.6, 0.3}));
  CHECK(draws(0.5, 1, {0.01 / 0.46, 0.36 / 0.46, 0.09 / 0.46}));
  CHECK(draws(1, 0.8, {0, 2.0 / 3, 1.0 / 3}));
  CHECK_REFUSED(Sampler(1, 0, 0), "top-p");
}

}  // namespace weightcast::testing
