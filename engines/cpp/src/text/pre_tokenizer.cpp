#include "text/pre_tokenizer.h"

#include <utility>

#include "base/error.h"
#include "base/utf8.h"
#include "text/byte_level.h"
#include "text/pattern.h"
#include "text/unicode.h"

namespace weightcast {
namespace {

constexpr char32_t kGpt2Pattern[] = UR"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Whether a stretch joins the word before it, given which of the two are matches.
using Joins = bool (*)(bool previous, bool current);

Joins joining_rule(std::string_view behavior) {
  if (behavior == "Isolated" || behavior == "Removed") return [](bool, bool) { return false; };
  if (behavior == "MergedWithPrevious") return [](bool previous, bool current) { return !previous && current; };
  if (behavior == "MergedWithNext") return [](bool previous, bool current) { return previous && !current; };
  if (behavior == "Contiguous") return [](bool previous, bool current) { return previous == current; };
  fail("the split behavior ", behavior, " is not implemented");
}

PreTokenizer splitter(Pattern pattern, std::string_view behavior, bool invert = false) {
  return
      [=, joins = joining_rule(behavior), removes = behavior == "Removed"](const Word& word, std::vector<Word>& out) {
        bool previous = false;
        for (const auto& [begin, end, matched] : partition(pattern, word.text)) {
          const bool current = matched != invert;
          if (removes && current) continue;
          if (begin == 0 || !joins(previous, current)) out.push_back({{}, word.first && begin == 0});
          out.back().text.append(word.text, begin, end - begin);
          previous = current;
        }
      };
}

PreTokenizer chain(std::vector<PreTokenizer> steps) {
  return [steps = std::move(steps)](Word whole, std::vector<Word>& out) {
    std::vector<Word> words = {std::move(whole)};
    for (const PreTokenizer& step : steps)
      for (Word& word : std::exchange(words, {})) step(std::move(word), words);
    for (Word& word : words) out.push_back(std::move(word));
  };
}

PreTokenizer byte_level(const Json& spec) {
  const PreTokenizer split =
      spec.flag("use_regex", true) ? splitter(regex_pattern(kGpt2Pattern), "Isolated") : chain({});
  return [=, prefix = spec.flag("add_prefix_space")](Word word, std::vector<Word>& out) {
    if (prefix && word.text.front() != ' ') word.text.insert(0, 1, U' ');
    const size_t start = out.size();
    split(std::move(word), out);
    for (size_t i = start; i < out.size(); ++i)
      for (char byte : to_utf8(std::exchange(out[i].text, {})))
        out[i].text += byte_alphabet()[static_cast<unsigned char>(byte)];
  };
}

PreTokenizer metaspace(const Json& spec) {
  const std::u32string mark = from_utf8(spec["replacement"].string());
  if (mark.size() != 1) fail("Metaspace needs one character as its replacement");
  std::string scheme = spec.flag("add_prefix_space", true) ? "always" : "never";
  if (const Json* given = spec.find("prepend_scheme")) scheme = given->string();
  const PreTokenizer split = spec.flag("split", true) ? splitter(literal_pattern(mark), "MergedWithNext") : chain({});
  return [=](Word word, std::vector<Word>& out) {
    word.text = replace_all(literal_pattern(U" "), word.text, mark);
    if (!word.text.starts_with(mark) && (scheme == "always" || (scheme == "first" && word.first)))
      word.text.insert(0, mark);
    split(std::move(word), out);
  };
}

}  // namespace

PreTokenizer read_pre_tokenizer(const Json* given) {
  if (!given) return chain({});
  const Json& spec = *given;
  const std::string& type = spec["type"].string();
  const PreTokenizer at_spaces = splitter(character_pattern(unicode::is_space), "Removed");
  const Pattern punctuation = character_pattern(unicode::is_punctuation);
  if (type == "ByteLevel") return byte_level(spec);
  if (type == "Metaspace") return metaspace(spec);
  if (type == "Split") return splitter(read_pattern(spec["pattern"]), spec["behavior"].string(), spec.flag("invert"));
  if (type == "Digits")
    return splitter(character_pattern(unicode::is_numeric), spec.flag("individual_digits") ? "Isolated" : "Contiguous");
  if (type == "Punctuation")
    return splitter(punctuation, spec.find("behavior") ? spec["behavior"].string() : "Isolated");
  if (type == "WhitespaceSplit") return at_spaces;
  if (type == "BertPreTokenizer") return chain({at_spaces, splitter(punctuation, "Isolated")});
  if (type != "Sequence") fail("the pre-tokenizer ", type, " is not implemented");
  std::vector<PreTokenizer> steps;
  for (const Json& step : spec["pretokenizers"].array()) steps.push_back(read_pre_tokenizer(&step));
  return chain(std::move(steps));
}

}  // namespace weightcast
