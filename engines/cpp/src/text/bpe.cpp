#include "text/bpe.h"

#include <queue>
#include <tuple>

#include "base/error.h"
#include "base/utf8.h"
#include "text/byte_level.h"

namespace weightcast {
namespace {

uint64_t pair_key(int left, int right) { return uint64_t(uint32_t(left)) << 32 | uint32_t(right); }

}  // namespace

Bpe::Bpe(const Json& spec)
    : byte_fallback_(spec.flag("byte_fallback")),
      fuse_unknown_(spec.flag("fuse_unk")),
      ignore_merges_(spec.flag("ignore_merges")) {
  if (const Json* type = spec.find("type"); type && type->string() != "BPE")
    fail("the model ", type->string(), " is not implemented");
  if (const Json* dropout = spec.find("dropout"); dropout && dropout->number()) fail("BPE dropout is not implemented");
  if (const Json* prefix = spec.find("continuing_subword_prefix"); prefix && !prefix->string().empty())
    fail("continuing_subword_prefix is not implemented");
  if (const Json* suffix = spec.find("end_of_word_suffix")) suffix_ = suffix->string();

  vocabulary_.reserve(spec["vocab"].object().size());
  for (const auto& [spelling, id] : spec["vocab"].object()) vocabulary_[spelling] = int(id.integer(0, kMaxTokenId));
  if (const Json* unknown = spec.find("unk_token")) unknown_ = find(unknown->string());
  const Json::Array& merges = spec["merges"].array();
  merges_.reserve(merges.size());
  for (size_t rank = 0; rank < merges.size(); ++rank) add_merge(merges[rank], rank);
}

int Bpe::find(const std::string& spelling) const {
  const auto found = vocabulary_.find(spelling);
  return found == vocabulary_.end() ? -1 : found->second;
}

int Bpe::require(const std::string& spelling) const {
  const int id = find(spelling);
  if (id < 0) fail("a merge needs the token '", spelling, "', which the vocabulary lacks");
  return id;
}

// Merges are spelled ["a", "b"] or, in older files, "a b".
void Bpe::add_merge(const Json& pair, size_t rank) {
  const size_t space = pair.is_array() ? 0 : pair.string().find(' ');
  if (pair.is_array() ? pair.array().size() != 2 : space == std::string::npos) fail("merge ", rank, " is not a pair");
  const std::string left = pair.is_array() ? pair.array()[0].string() : pair.string().substr(0, space);
  const std::string right = pair.is_array() ? pair.array()[1].string() : pair.string().substr(space + 1);
  merges_[pair_key(require(left), require(right))] = {rank, require(left + right)};
}

bool Bpe::fall_back_to_bytes(const std::string& letter, std::vector<int>& ids) const {
  std::vector<int> bytes;
  for (char byte : letter)
    if (bytes.emplace_back(find(byte_token(static_cast<unsigned char>(byte)))) < 0) return false;
  ids.insert(ids.end(), bytes.begin(), bytes.end());
  return true;
}

std::vector<int> Bpe::letters(std::u32string_view word) const {
  std::vector<int> ids;
  bool pending = false;  // an unknown token, held back so that a run of them can fuse
  for (size_t i = 0; i < word.size(); ++i) {
    const std::string letter = to_utf8(word.substr(i, 1)) + (i + 1 == word.size() ? suffix_ : "");
    const int id = find(letter);
    if (id < 0 && ((byte_fallback_ && fall_back_to_bytes(letter, ids)) || unknown_ < 0)) continue;
    if (pending && (id >= 0 || !fuse_unknown_)) ids.push_back(unknown_);
    if (id >= 0) ids.push_back(id);
    pending = id < 0;
  }
  if (pending) ids.push_back(unknown_);
  return ids;
}

// A heap over a linked list, since sentencepiece models take a whole text as one word.
void Bpe::encode(std::u32string_view word, std::vector<int>& ids) const {
  if (const int whole = ignore_merges_ ? find(to_utf8(word)) : -1; whole >= 0) return ids.push_back(whole);
  struct Symbol {
    int id;  // -1 once merged into the one before
    size_t previous, next;
  };
  std::vector<Symbol> symbols;
  for (int id : letters(word)) symbols.push_back({id, symbols.size() - 1, symbols.size() + 1});

  const auto merge_at = [&](size_t left) -> const Merge* {
    if (left >= symbols.size() || symbols[left].next == symbols.size()) return nullptr;
    const auto found = merges_.find(pair_key(symbols[left].id, symbols[symbols[left].next].id));
    return found == merges_.end() ? nullptr : &found->second;
  };
  using Candidate = std::tuple<size_t, size_t, int>;  // rank, position, result
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto propose = [&](size_t left) {
    if (const Merge* merge = merge_at(left)) candidates.emplace(merge->rank, left, merge->id);
  };
  for (size_t left = 0; left < symbols.size(); ++left) propose(left);
  while (!candidates.empty()) {
    const auto [rank, left, id] = candidates.top();
    candidates.pop();
    if (const Merge* merge = merge_at(left); !merge || merge->id != id) continue;
    Symbol &kept = symbols[left], &gone = symbols[kept.next];
    kept.id = id, kept.next = gone.next, gone.id = -1;
    if (kept.next < symbols.size()) symbols[kept.next].previous = left;
    propose(kept.previous);
    propose(left);
  }
  for (const Symbol& symbol : symbols)
    if (symbol.id >= 0) ids.push_back(symbol.id);
}

}  // namespace weightcast
