#include "text/tokenizer.h"

#include <algorithm>

#include "base/error.h"
#include "base/utf8.h"
#include "text/byte_level.h"

namespace weightcast {
namespace {

int token_id(const Json& value) { return int(value.integer(0, kMaxTokenId)); }

// Upstream's converter writes whatever the config held: a number, a list, or None.
std::vector<int> upstream_ids(const Container& file, const char* key) {
  const std::optional<Json> value = Json::try_parse(file.metadata(key));
  if (file.metadata(key) == "None") return {};
  if (!value) fail(key, " is not a token id");
  std::vector<int> ids;
  for (const Json& id : value->is_array() ? value->array() : Json::Array{*value})
    ids.push_back(about(key, [&] { return token_id(id); }));
  return ids;
}

}  // namespace

FileTokenizer::FileTokenizer(const Container& file, size_t vocab_size) {
  read_table(file.tensor("tokenizer.tokens").bytes, vocab_size);
  const std::vector<std::string> printed = bytes_;
  if (file.tensors().contains("tokenizer.json"))
    about("tokenizer", [&] { follow_extras(file); });
  else
    follow_upstream(file);
  if (pipeline_) return;
  // Ordinary tokens come second, to replace the byte-fallback tokens that spell the same byte.
  for (bool single_bytes : {true, false})
    for (size_t id = 0; id < vocab_size; ++id)
      if ((id - first_byte_token_ < 256) == single_bytes) lexicon_.add(printed[id], int(id));
}

void FileTokenizer::read_table(std::string_view table, size_t vocab_size) {
  if (size_t count = size_t(std::count(table.begin(), table.end(), '\0')); count != vocab_size || table.back())
    fail("tokenizer.tokens has ", count, " entries, but vocab_size is ", vocab_size);
  for (size_t end; (end = table.find('\0')) != std::string_view::npos; table.remove_prefix(end + 1))
    bytes_.emplace_back(table.substr(0, end));
  first_byte_token_ = size_t(std::find(bytes_.begin(), bytes_.end(), byte_token(0)) - bytes_.begin());
  for (size_t byte = 0; byte < 256 && first_byte_token_ + byte < vocab_size; ++byte)
    if (std::string& entry = bytes_[first_byte_token_ + byte]; entry == byte_token(static_cast<unsigned char>(byte)))
      entry.assign(1, char(byte));
}

void FileTokenizer::follow_upstream(const Container& file) {
  caveat_ = "the file has no merges";
  if (const auto ids = upstream_ids(file, "bos_token_id"); !ids.empty()) bos_id_ = ids.front();
  stop_ids_ = upstream_ids(file, "eos_token_id");
  const auto ends_turn = [](std::string_view t) { return t == "<|eot_id|>" || t == "<|end|>" || t == "<|im_end|>"; };
  if (const auto last = std::find_if(bytes_.rbegin(), bytes_.rend(), ends_turn); last != bytes_.rend())
    stop_ids_.push_back(int(bytes_.rend() - last) - 1);
}

void FileTokenizer::follow_extras(const Container& file) {
  const Json config = Json::parse(file.metadata("tokenizer_config"));
  if (config["add_bos"].boolean()) bos_id_ = token_id(config["bos_id"]);
  for (const Json& id : config["stop_ids"].array()) stop_ids_.push_back(token_id(id));

  const Json spec = Json::parse(file.tensor("tokenizer.json").bytes);
  restore_nuls(spec["model"]["vocab"]);
  if (const Json* added = spec.find("added_tokens"))
    for (const Json& token : added->array())
      if (size_t id = size_t(token_id(token["id"])); id < bytes_.size() && token.flag("special")) bytes_[id].clear();
  try {
    pipeline_.emplace(spec);
  } catch (const Error& error) {
    caveat_ = error.what();
  }
}

// The table writes NUL as 0x07. The spelling in the vocabulary tells which of those bytes were NULs.
void FileTokenizer::restore_nuls(const Json& vocabulary) {
  if (vocabulary.is_array()) return;
  for (const auto& [spelling, id] : vocabulary.object()) {
    if (size_t(token_id(id)) >= bytes_.size()) continue;
    std::string& bytes = bytes_[size_t(token_id(id))];
    size_t at = bytes.find('\a');
    if (at == std::string::npos) continue;
    for (char32_t letter : from_utf8(spelling)) {
      const bool nul = letter == 0 || letter == byte_alphabet()[0];
      if (at == std::string::npos || !(nul || letter == '\a' || letter == byte_alphabet()['\a'])) continue;
      if (nul) bytes[at] = '\0';
      at = bytes.find('\a', at + 1);
    }
  }
}

void FileTokenizer::match_longest(std::string_view text, std::vector<int>& ids) const {
  for (size_t at = 0; at < text.size();) {
    const auto* found = lexicon_.longest_prefix(text.substr(at));
    if (!found) fail("no token spells byte ", at, " of the text");
    ids.push_back(found->second);
    at += found->first.size();
  }
}

std::vector<int> FileTokenizer::encode(std::string_view text, bool plain_prompt) const {
  std::vector<int> ids;
  if (plain_prompt && bos_id_) ids.push_back(*bos_id_);
  if (pipeline_)
    pipeline_->encode(text, ids);
  else
    match_longest(text, ids);
  return ids;
}

}  // namespace weightcast
