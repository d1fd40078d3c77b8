#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "text/unicode.h"

namespace weightcast {

// The part of Oniguruma's syntax that tokenizers use: alternatives, groups, (?i:), lookahead, classes, \p{..}, \s, \d
// and greedy repeats. Anything else is refused. std::regex will not do: it knows no Unicode categories.
class Regex {
 public:
  explicit Regex(std::u32string_view pattern);

  // The end of the match that starts at `at`, or `at` if there is none or it is empty.
  size_t match(std::u32string_view text, size_t at) const;

 private:
  class Compiler;

  struct CharacterSet {
    std::vector<std::pair<char32_t, char32_t>> ranges;
    unicode::Categories categories = 0;
    bool spaces = false, non_spaces = false, negated = false;

    bool contains(char32_t code) const;
  };

  // A fork tries the next step first, and its target if that fails. A lookahead's body follows it, and ends in an
  // accept just before its target.
  struct Step {
    enum Kind { kCharacter, kFork, kJump, kLookahead, kNegativeLookahead, kAccept } kind;
    int operand = 0;  // an index into sets_, or the target, relative to this step
  };
  using Program = std::vector<Step>;

  size_t run(const Step* step, std::u32string_view text, size_t at, size_t& budget) const;

  std::vector<CharacterSet> sets_;
  Program program_;
};

}  // namespace weightcast
