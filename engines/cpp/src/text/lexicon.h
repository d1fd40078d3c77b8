#pragma once

#include <map>
#include <string_view>

namespace weightcast {

// Finds the longest of a set of strings that a text starts with.
template <class String, class Value>
class Lexicon {
 public:
  using View = std::basic_string_view<typename String::value_type>;
  using Entry = std::pair<const String, Value>;

  void add(String key, Value value) {
    if (!key.empty()) entries_[std::move(key)] = value;
  }

  const Entry* longest_prefix(View text) const {
    // The last key that does not sort after the text is either the answer, or shares with the text a prefix that
    // is at least as long as the answer.
    for (auto after = entries_.upper_bound(text); after != entries_.begin(); after = entries_.upper_bound(text)) {
      const Entry& entry = *--after;
      if (text.starts_with(entry.first)) return &entry;
      size_t shared = 0;
      while (entry.first[shared] == text[shared]) ++shared;
      text = text.substr(0, shared);
    }
    return nullptr;
  }

 private:
  std::map<String, Value, std::less<>> entries_;
};

}  // namespace weightcast
