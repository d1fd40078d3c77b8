#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/json.h"

namespace weightcast {

// A stretch of text, never empty, that no merge crosses.
struct Word {
  std::u32string text;
  bool first;  // it begins the whole input
};

// Appends the words that one word splits into.
using PreTokenizer = std::function<void(Word word, std::vector<Word>& out)>;

// From the "pre_tokenizer" of a tokenizer.json, which may be absent.
PreTokenizer read_pre_tokenizer(const Json* spec);

}  // namespace weightcast
