#include "text/unicode.h"

#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <vector>

namespace weightcast::unicode {
namespace {

#include "text/unicode_tables.h"

constexpr char32_t kCategoryBits = 31, kNumeric = 32, kPunctuation = 64, kControl = 128, kAccent = 256;

// Hangul syllables are numbered by their leading consonant, vowel and trailing consonant, and need no table.
constexpr char32_t kSyllable = 0xAC00, kLead = 0x1100, kVowel = 0x1161, kTrail = 0x11A7;
constexpr char32_t kLeads = 19, kVowels = 21, kTrails = 28, kSyllables = kLeads * kVowels * kTrails;

// Rows sorted by their first column, a code point.
template <size_t Columns>
struct Table {
  using Row = std::array<char32_t, Columns>;
  std::vector<Row> rows;

  explicit Table(std::span<const int> steps) {
    Row row = {};
    for (size_t i = 0; i < steps.size(); ++i) {
      row[i % Columns] += char32_t(steps[i]);
      if (i % Columns == Columns - 1) rows.push_back(row);
    }
  }

  const Row* at_or_before(char32_t code) const {
    const auto after = std::partition_point(rows.begin(), rows.end(), [&](const Row& row) { return row[0] <= code; });
    return after == rows.begin() ? nullptr : &after[-1];
  }

  const Row* find(char32_t code) const {
    const Row* row = at_or_before(code);
    return row && (*row)[0] == code ? row : nullptr;
  }
};

char32_t properties(char32_t code) {
  static const Table<2> table(kProperties);
  return (*table.at_or_before(code))[1];
}

char32_t combining_class(char32_t code) {
  static const Table<2> table(kCombiningClasses);
  const auto* row = table.find(code);
  return row ? (*row)[1] : 0;
}

void decompose(char32_t code, std::u32string& out) {
  static const Table<4> table(kDecompositions);
  if (const char32_t index = code - kSyllable; index < kSyllables) {
    out += {char32_t(kLead + index / kTrails / kVowels), char32_t(kVowel + index / kTrails % kVowels)};
    if (index % kTrails) out += char32_t(kTrail + index % kTrails);
  } else if (const auto* row = table.find(code)) {
    decompose((*row)[1], out);
    if ((*row)[2]) decompose((*row)[2], out);
  } else {
    out += code;
  }
}

// 0 if the two do not compose.
char32_t compose(char32_t first, char32_t second) {
  static const auto pairs = [] {
    std::map<std::pair<char32_t, char32_t>, char32_t> result;
    for (const auto& [code, left, right, composes] : Table<4>(kDecompositions).rows)
      if (composes) result[{left, right}] = code;
    return result;
  }();
  if (first - kLead < kLeads && second - kVowel < kVowels)
    return kSyllable + ((first - kLead) * kVowels + second - kVowel) * kTrails;
  if (first - kSyllable < kSyllables && (first - kSyllable) % kTrails == 0 && second - kTrail - 1 < kTrails - 1)
    return first + second - kTrail;
  const auto found = pairs.find({first, second});
  return found == pairs.end() ? 0 : found->second;
}

}  // namespace

Categories categories_named(std::string_view name) {
  const std::string_view names = kCategoryNames;
  Categories result = 0;
  for (size_t index = 0; index < names.size() / 2; ++index)
    if (!name.empty() && names.substr(2 * index, 2).starts_with(name)) result |= Categories(1) << index;
  return result;
}

Categories category(char32_t code) { return Categories(1) << (properties(code) & kCategoryBits); }

bool is_space(char32_t code) {
  static const Categories separators = categories_named("Z");
  return (code >= '\t' && code <= '\r') || code == 0x85 || category(code) & separators;
}

bool is_numeric(char32_t code) { return properties(code) & kNumeric; }
bool is_punctuation(char32_t code) { return properties(code) & kPunctuation; }
bool is_control(char32_t code) { return properties(code) & kControl; }
bool is_accent(char32_t code) { return properties(code) & kAccent; }

std::u32string nfd(std::u32string_view text) {
  std::u32string out;
  for (char32_t code : text) decompose(code, out);
  for (auto marks = out.begin(); (marks = std::find_if(marks, out.end(), combining_class)) != out.end();) {
    const auto end = std::find_if_not(marks, out.end(), combining_class);
    std::stable_sort(marks, end, [](char32_t a, char32_t b) { return combining_class(a) < combining_class(b); });
    marks = end;
  }
  return out;
}

std::u32string nfc(std::u32string_view text) {
  std::u32string out;
  size_t starter = std::u32string::npos;
  for (char32_t code : nfd(text)) {
    const char32_t rank = combining_class(code);
    const bool reaches = starter < out.size() && (starter + 1 == out.size() || combining_class(out.back()) < rank);
    if (const char32_t joined = reaches ? compose(out[starter], code) : 0) {
      out[starter] = joined;
      continue;
    }
    if (rank == 0) starter = out.size();
    out += code;
  }
  return out;
}

std::u32string lowercase(std::u32string_view text) {
  static const Table<3> table(kLowercase);
  std::u32string out;
  for (char32_t code : text) {
    const auto* row = table.find(code);
    out += row ? (*row)[1] : code;
    if (row && (*row)[2]) out += (*row)[2];
  }
  return out;
}

}  // namespace weightcast::unicode
