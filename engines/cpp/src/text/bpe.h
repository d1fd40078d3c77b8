#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/json.h"

namespace weightcast {

inline constexpr size_t kMaxTokenId = 1 << 30;

// Byte-pair encoding of one word, from the "model" of a tokenizer.json.
class Bpe {
 public:
  explicit Bpe(const Json& spec);

  void encode(std::u32string_view word, std::vector<int>& ids) const;

 private:
  struct Merge {
    size_t rank;
    int id;
  };

  int find(const std::string& spelling) const;  // -1 if there is none
  int require(const std::string& spelling) const;
  void add_merge(const Json& pair, size_t rank);
  std::vector<int> letters(std::u32string_view word) const;
  bool fall_back_to_bytes(const std::string& letter, std::vector<int>& ids) const;

  std::unordered_map<std::string, int> vocabulary_;
  std::unordered_map<uint64_t, Merge> merges_;
  std::string suffix_;
  int unknown_ = -1;
  bool byte_fallback_, fuse_unknown_, ignore_merges_;
};

}  // namespace weightcast
