#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/container.h"
#include "text/pipeline.h"

namespace weightcast {

// The tokenizer of a .yalm file: exact where the file has a tokenizer.json that Pipeline implements, and otherwise
// upstream's longest match.
class Tokenizer {
 public:
  Tokenizer(const Container& file, size_t vocab_size);

  // Why the ids may differ from those that the model was trained on. Empty if they do not.
  const std::string& caveat() const { return caveat_; }

  // A plain prompt gets the BOS token if the model wants one. Text from a chat template has its own.
  std::vector<int> encode(std::string_view text, bool plain_prompt = true) const;
  // What a token prints as: part of a character sometimes, and nothing if it is special.
  const std::string& bytes(int id) const { return bytes_.at(size_t(id)); }
  const std::vector<int>& stop_ids() const { return stop_ids_; }

 private:
  void read_table(std::string_view table, size_t vocab_size);
  void follow_upstream(const Container& file);
  void follow_extras(const Container& file);
  void restore_nuls(const Json& vocabulary);
  void match_longest(std::string_view text, std::vector<int>& ids) const;

  std::vector<std::string> bytes_;
  size_t first_byte_token_ = 0;  // of the 256, or the size of the vocabulary if there are none
  std::optional<int> bos_id_;
  std::vector<int> stop_ids_;
  std::optional<Pipeline> pipeline_;
  std::string caveat_;
  Lexicon<std::string, int> lexicon_;
};

}  // namespace weightcast
