#include "text/regex.h"

#include <algorithm>

#include "base/error.h"
#include "base/utf8.h"

namespace weightcast {

constexpr size_t kNoMatch = std::u32string_view::npos;

class Regex::Compiler {
 public:
  Compiler(std::u32string_view pattern, std::vector<CharacterSet>& sets) : pattern_(pattern), sets_(sets) {}

  Program compile() {
    Program program = alternatives(0);
    if (at_ != pattern_.size()) refuse();
    program.push_back({Step::kAccept});
    return program;
  }

 private:
  static constexpr int kMaxDepth = 32, kMaxSteps = 100'000, kUnbounded = -1;

  [[noreturn]] void refuse() const {
    fail("the pattern '", to_utf8(pattern_), "' is not understood at character ", at_);
  }

  bool sees(std::u32string_view any) const { return at_ < pattern_.size() && any.find(pattern_[at_]) != kNoMatch; }

  bool accept(std::u32string_view word) {
    if (!pattern_.substr(at_).starts_with(word)) return false;
    at_ += word.size();
    return true;
  }

  char32_t next() {
    if (at_ == pattern_.size()) refuse();
    return pattern_[at_++];
  }

  void append(Program& program, const Program& more) const {
    if (program.size() + more.size() > kMaxSteps) refuse();
    program.insert(program.end(), more.begin(), more.end());
  }

  Program alternatives(int depth) {
    if (depth > kMaxDepth) refuse();
    Program program = sequence(depth);
    while (accept(U"|")) {
      const Program other = sequence(depth);
      program.insert(program.begin(), {Step::kFork, int(program.size()) + 2});
      program.push_back({Step::kJump, int(other.size()) + 1});
      append(program, other);
    }
    return program;
  }

  Program sequence(int depth) {
    Program program;
    while (at_ < pattern_.size() && !sees(U"|)")) append(program, repeated(accept(U"(") ? group(depth) : character()));
    return program;
  }

  Program group(int depth) {
    const bool was_folding = folding_, ahead = accept(U"?="), not_ahead = !ahead && accept(U"?!");
    if (!ahead && !not_ahead && !accept(U"?:") && accept(U"?i:")) folding_ = true;
    Program body = alternatives(depth + 1);
    if (!accept(U")")) refuse();
    folding_ = was_folding;
    if (ahead || not_ahead) {
      body.push_back({Step::kAccept});
      body.insert(body.begin(), {ahead ? Step::kLookahead : Step::kNegativeLookahead, int(body.size()) + 1});
    }
    return body;
  }

  Program repeated(const Program& body) {
    if (accept(U"?")) return repeat(body, 0, 1);
    if (accept(U"*")) return repeat(body, 0, kUnbounded);
    if (accept(U"+")) return repeat(body, 1, kUnbounded);
    if (!accept(U"{")) return body;
    const int least = count(), most = !accept(U",") ? least : sees(U"}") ? kUnbounded : count();
    if (!accept(U"}") || (most != kUnbounded && most < least)) refuse();
    return repeat(body, least, most);
  }

  Program repeat(const Program& body, int least, int most) const {
    const int size = int(body.size());
    Program program;
    for (int i = 0; i < least; ++i) append(program, body);
    for (int left = most == kUnbounded ? 1 : most - least; left > 0; --left) {
      program.push_back({Step::kFork, most == kUnbounded ? size + 2 : left * (size + 1)});
      append(program, body);
    }
    if (most == kUnbounded) program.push_back({Step::kJump, -size - 1});
    return program;
  }

  int count() {
    int value = 0, digits = 0;
    for (; digits < 3 && sees(U"0123456789"); ++digits) value = value * 10 + int(next() - '0');
    if (!digits) refuse();
    return value;
  }

  Program character() {
    if (sees(U"?*+{^$.")) refuse();
    CharacterSet set;
    if (accept(U"[")) {
      set.negated = accept(U"^");
      if (sees(U"]")) refuse();
      while (!accept(U"]")) member(set, true);
    } else {
      member(set, false);
    }
    sets_.push_back(std::move(set));
    return {{Step::kCharacter, int(sets_.size()) - 1}};
  }

  void member(CharacterSet& set, bool in_brackets) {
    if (accept(U"\\s")) return void(set.spaces = true);
    if (accept(U"\\S")) return void(set.non_spaces = true);
    if (accept(U"\\d")) return void(set.categories |= unicode::categories_named("Nd"));
    if (accept(U"\\p{")) return void(set.categories |= categories());
    if (accept(U"\\P{")) return void(set.categories |= ~categories());
    if (sees(U"[") || (in_brackets && accept(U"&&"))) refuse();
    const char32_t first = literal();
    const bool range = in_brackets && !pattern_.substr(at_).starts_with(U"-]") && accept(U"-");
    set.ranges.emplace_back(first, range ? literal() : first);
    if (folding_) fold(set, first, set.ranges.back().second);
  }

  unicode::Categories categories() {
    std::string name;
    while (!accept(U"}")) append_utf8(name, next());
    if (folding_ || !unicode::categories_named(name)) refuse();
    return unicode::categories_named(name);
  }

  char32_t literal() {
    if (!accept(U"\\")) return next();
    const char32_t code = next();
    if (size_t index = std::u32string_view(U"tnvfr").find(code); index != kNoMatch) return char32_t('\t' + index);
    if (code >= 0x80 || unicode::category(code) & (unicode::categories_named("L") | unicode::categories_named("N")))
      refuse();
    return code;
  }

  // ASCII only, which is enough for the English contractions that it is used for.
  void fold(CharacterSet& set, char32_t first, char32_t last) const {
    constexpr char32_t kLongS = 0x17F, kKelvin = 0x212A, kCaseBit = 0x20;
    if (last >= 0x80) refuse();
    for (char32_t code = first; code <= last; ++code) {
      const char32_t lower = code | kCaseBit;
      if (lower >= 'a' && lower <= 'z') set.ranges.emplace_back(code ^ kCaseBit, code ^ kCaseBit);
      if (lower == 's') set.ranges.emplace_back(kLongS, kLongS);
      if (lower == 'k') set.ranges.emplace_back(kKelvin, kKelvin);
    }
  }

  std::u32string_view pattern_;
  std::vector<CharacterSet>& sets_;
  size_t at_ = 0;
  bool folding_ = false;
};

Regex::Regex(std::u32string_view pattern) : program_(Compiler(pattern, sets_).compile()) {}

bool Regex::CharacterSet::contains(char32_t code) const {
  const auto covers = [&](const auto& range) { return range.first <= code && code <= range.second; };
  return negated !=
         (std::any_of(ranges.begin(), ranges.end(), covers) || (categories && categories & unicode::category(code)) ||
          ((spaces || non_spaces) && (unicode::is_space(code) ? spaces : non_spaces)));
}

size_t Regex::match(std::u32string_view text, size_t at) const {
  // Far more than a real pattern needs; one that backtracks without end is stopped.
  size_t budget = 1'000'000 + 100 * (text.size() - at);
  const size_t end = run(program_.data(), text, at, budget);
  return end == kNoMatch ? at : end;
}

size_t Regex::run(const Step* step, std::u32string_view text, size_t at, size_t& budget) const {
  std::vector<std::pair<const Step*, size_t>> untried;
  for (; budget; --budget) {
    bool passed = true;
    switch (step->kind) {
      case Step::kAccept:
        return at;
      case Step::kCharacter:
        passed = at < text.size() && sets_[size_t(step->operand)].contains(text[at]);
        ++at, ++step;
        break;
      case Step::kFork:
        untried.emplace_back(step + step->operand, at);
        ++step;
        break;
      case Step::kLookahead:
      case Step::kNegativeLookahead:
        passed = (run(step + 1, text, at, budget) != kNoMatch) == (step->kind == Step::kLookahead);
        [[fallthrough]];
      case Step::kJump:
        step += step->operand;
    }
    if (passed) continue;
    if (untried.empty()) return kNoMatch;
    step = untried.back().first, at = untried.back().second;
    untried.pop_back();
  }
  fail("the tokenizer's pattern takes too long on this text");
}

}  // namespace weightcast
