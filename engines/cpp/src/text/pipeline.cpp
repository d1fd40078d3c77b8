#include "text/pipeline.h"

#include "base/error.h"
#include "base/utf8.h"
#include "text/unicode.h"

namespace weightcast {

Pipeline::Pipeline(const Json& spec)
    : normalizer_(read_normalizer(spec.find("normalizer"))),
      pre_tokenizer_(read_pre_tokenizer(spec.find("pre_tokenizer"))),
      bpe_(spec["model"]) {
  if (const Json* version = spec.find("version"); version && version->string() != "1.0")
    fail("version ", version->string(), " of tokenizer.json is not implemented");
  if (!spec.find("added_tokens")) return;
  for (const Json& token : spec["added_tokens"].array()) {
    if (token.flag("single_word")) fail("single_word added tokens are not implemented");
    const std::u32string content = from_utf8(token["content"].string());
    const AddedToken added = {int(token["id"].integer(0, kMaxTokenId)), token.flag("lstrip"), token.flag("rstrip")};
    if (token.flag("normalized"))
      normalized_tokens_.add(normalizer_(content), added);
    else
      raw_tokens_.add(content, added);
  }
}

// Emits the added tokens in `word`, and hands what lies between them to `between`.
void Pipeline::cut_at(const AddedTokens& tokens, const Word& word, std::vector<int>& ids,
                      const std::function<void(Word)>& between) {
  const std::u32string_view text = word.text;
  size_t done = 0;
  const auto flush = [&](size_t end) {
    if (done < end) between({std::u32string(text.substr(done, end - done)), word.first && done == 0});
  };
  for (size_t at = 0; at < text.size();) {
    const auto* found = tokens.longest_prefix(text.substr(at));
    if (!found) {
      ++at;
      continue;
    }
    const auto& [content, token] = *found;
    size_t begin = at;
    while (token.strips_left && begin > done && unicode::is_space(text[begin - 1])) --begin;
    flush(begin);
    ids.push_back(token.id);
    done = at += content.size();
    while (token.strips_right && done < text.size() && unicode::is_space(text[done])) ++done;
  }
  flush(text.size());
}

void Pipeline::encode(std::string_view text, std::vector<int>& ids) const {
  cut_at(raw_tokens_, {from_utf8(text), true}, ids, [&](Word raw) {
    cut_at(normalized_tokens_, {normalizer_(std::move(raw.text)), raw.first}, ids, [&](Word normalized) {
      std::vector<Word> words;
      pre_tokenizer_(std::move(normalized), words);
      for (const Word& word : words) bpe_.encode(word.text, ids);
    });
  });
}

}  // namespace weightcast
