#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "weightcast/engine.h"

namespace weightcast {

extern const char kUsage[];

struct Arguments {
  enum class Mode { kCompletion, kPerplexity, kTokenize, kHelp };

  Mode mode = Mode::kCompletion;
  std::string path, text;
  EngineOptions engine;
  size_t steps = 256;
  double temperature = 1, top_p = 1;
  std::optional<uint64_t> seed;
};

Arguments parse_arguments(std::span<char* const> words);

}  // namespace weightcast
