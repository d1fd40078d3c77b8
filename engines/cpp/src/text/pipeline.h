#pragma once

#include "text/bpe.h"
#include "text/lexicon.h"
#include "text/normalizer.h"
#include "text/pre_tokenizer.h"

namespace weightcast {

// Encodes text as the `tokenizers` library does with the same tokenizer.json, leaving out its post-processor.
// A step that is not implemented is refused, never approximated.
class Pipeline {
 public:
  explicit Pipeline(const Json& spec);

  void encode(std::string_view text, std::vector<int>& ids) const;

 private:
  struct AddedToken {
    int id;
    bool strips_left, strips_right;
  };
  using AddedTokens = Lexicon<std::u32string, AddedToken>;

  static void cut_at(const AddedTokens& tokens, const Word& word, std::vector<int>& ids,
                     const std::function<void(Word)>& between);

  Normalizer normalizer_;
  PreTokenizer pre_tokenizer_;
  Bpe bpe_;
  AddedTokens raw_tokens_, normalized_tokens_;
};

}  // namespace weightcast
