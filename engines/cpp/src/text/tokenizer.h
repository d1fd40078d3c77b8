#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/container.h"
#include "text/pipeline.h"
#include "weightcast/engine.h"

namespace weightcast {

// The tokenizer of a .yalm file: exact where the file has a tokenizer.json that Pipeline implements, and otherwise
// upstream's longest match.
class FileTokenizer final : public Tokenizer {
 public:
  FileTokenizer(const Container& file, size_t vocab_size);

  std::vector<int> encode(std::string_view text, bool plain_prompt = true) const override;
  const std::string& bytes(int id) const override { return bytes_.at(size_t(id)); }
  const std::vector<int>& stop_ids() const override { return stop_ids_; }
  const std::string& caveat() const override { return caveat_; }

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
