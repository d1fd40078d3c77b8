#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/json.h"

namespace weightcast {

// Gives the end of the match that starts at a position, or that position if there is none.
using Pattern = std::function<size_t(std::u32string_view text, size_t at)>;

Pattern literal_pattern(std::u32string literal);
Pattern regex_pattern(std::u32string_view source);
Pattern character_pattern(bool (*test)(char32_t));
// {"String": ...} or {"Regex": ...}
Pattern read_pattern(const Json& spec);

struct Stretch {
  size_t begin, end;
  bool matched;
};

// Cuts all of `text` into matches and the stretches between them.
std::vector<Stretch> partition(const Pattern& pattern, std::u32string_view text);
std::u32string replace_all(const Pattern& pattern, std::u32string_view text, std::u32string_view replacement);

}  // namespace weightcast
