#include "text/normalizer.h"

#include "base/error.h"
#include "base/utf8.h"
#include "text/pattern.h"
#include "text/unicode.h"

namespace weightcast {
namespace {

bool is_ideograph(char32_t code) {
  constexpr char32_t kRanges[][2] = {{0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},  {0x20000, 0x2A6DF},
                                     {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF}, {0x2F800, 0x2FA1F}};
  for (const auto& [first, last] : kRanges)
    if (first <= code && code <= last) return true;
  return false;
}

Normalizer bert_normalizer(const Json& spec) {
  const bool clean = spec.flag("clean_text"), space_out = spec.flag("handle_chinese_chars");
  const bool lower = spec.flag("lowercase"), strip_accents = spec.flag("strip_accents", lower);
  return [=](const std::u32string& text) {
    std::u32string out;
    for (char32_t code : text) {
      if (space_out && is_ideograph(code))
        out += {U' ', code, U' '};
      else if (!clean || !unicode::is_control(code))
        out += clean && unicode::is_space(code) ? U' ' : code;
    }
    if (strip_accents) std::erase_if(out = unicode::nfd(out), unicode::is_accent);
    return lower ? unicode::lowercase(out) : out;
  };
}

Normalizer normalizer_sequence(const Json& specs) {
  std::vector<Normalizer> steps;
  for (const Json& spec : specs.array()) steps.push_back(read_normalizer(&spec));
  return [=](std::u32string text) {
    for (const Normalizer& step : steps) text = step(std::move(text));
    return text;
  };
}

}  // namespace

Normalizer read_normalizer(const Json* spec) {
  if (!spec) return [](std::u32string text) { return text; };
  const std::string& type = (*spec)["type"].string();
  if (type == "Sequence") return normalizer_sequence((*spec)["normalizers"]);
  if (type == "NFC") return unicode::nfc;
  if (type == "NFD") return unicode::nfd;
  if (type == "Lowercase") return unicode::lowercase;
  if (type == "BertNormalizer") return bert_normalizer(*spec);
  if (type == "Prepend")
    return [prefix = from_utf8((*spec)["prepend"].string())](const std::u32string& text) {
      return text.empty() ? text : prefix + text;
    };
  if (type == "Replace")
    return [pattern = read_pattern((*spec)["pattern"]), content = from_utf8((*spec)["content"].string())](
               const std::u32string& text) { return replace_all(pattern, text, content); };
  fail("the normalizer ", type, " is not implemented");
}

}  // namespace weightcast
