#include "text/pattern.h"

#include "base/utf8.h"
#include "text/regex.h"

namespace weightcast {

Pattern literal_pattern(std::u32string literal) {
  return [=](std::u32string_view text, size_t at) {
    return text.substr(at).starts_with(literal) ? at + literal.size() : at;
  };
}

Pattern regex_pattern(std::u32string_view source) {
  return [regex = Regex(source)](std::u32string_view text, size_t at) { return regex.match(text, at); };
}

Pattern character_pattern(bool (*test)(char32_t)) {
  return [=](std::u32string_view text, size_t at) { return at + test(text[at]); };
}

Pattern read_pattern(const Json& spec) {
  if (const Json* literal = spec.find("String")) return literal_pattern(from_utf8(literal->string()));
  return regex_pattern(from_utf8(spec["Regex"].string()));
}

std::vector<Stretch> partition(const Pattern& pattern, std::u32string_view text) {
  std::vector<Stretch> stretches;
  for (size_t at = 0; at < text.size(); at = stretches.back().end) {
    if (const size_t end = pattern(text, at); end > at)
      stretches.push_back({at, end, true});
    else if (stretches.empty() || stretches.back().matched)
      stretches.push_back({at, at + 1, false});
    else
      ++stretches.back().end;
  }
  return stretches;
}

std::u32string replace_all(const Pattern& pattern, std::u32string_view text, std::u32string_view replacement) {
  std::u32string out;
  for (const auto& [begin, end, matched] : partition(pattern, text))
    out += matched ? replacement : text.substr(begin, end - begin);
  return out;
}

}  // namespace weightcast
