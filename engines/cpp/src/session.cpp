#include <algorithm>
#include <cmath>
#include <utility>

#include "backend.h"
#include "base/error.h"
#include "model/decoder.h"
#include "weightcast/engine.h"

namespace weightcast {
namespace {

// Dynamic rope scaling only begins where the declared context ends.
size_t longest_context(const Decoder& decoder) {
  if (decoder.ropes.empty() || decoder.embedding.learned_positions) return decoder.context;
  const Rope& rope = decoder.ropes.front();
  if (rope.scaling != Rope::Scaling::kDynamic) return decoder.context;
  return std::max(decoder.context, size_t(std::min(rope.factor * double(rope.original_context), 1e9)));
}

}  // namespace

Session::Session(const Decoder& decoder, std::unique_ptr<Backend> backend, size_t context)
    : decoder_(decoder), backend_(std::move(backend)), context_(context ? context : longest_context(decoder)) {
  if (context_ > longest_context(decoder))
    fail("a context of ", context_, " tokens exceeds the model's ", longest_context(decoder));
}

Session::~Session() = default;

size_t Session::vocab_size() const { return decoder_.embedding.vocab_size; }

size_t Session::cache_bytes() const { return backend_->cache_bytes(); }

void Session::check(std::span<const int> ids) const {
  if (ids.empty()) fail("the prompt is empty, and this model has no token to begin with");
  if (size() + ids.size() > context_)
    fail("the prompt has ", size() + ids.size(), " tokens, but the context holds ", context_, "; shorten it");
  for (int id : ids)
    if (id < 0 || size_t(id) >= vocab_size())
      fail("token ", id, " is not among the model's ", vocab_size(), " embeddings");
}

size_t Session::count_long_ropes() const {
  return size_t(std::count_if(decoder_.ropes.begin(), decoder_.ropes.end(), [&](const Rope& rope) {
    return rope.scaling == Rope::Scaling::kLongRope && size() > rope.original_context;
  }));
}

std::span<const float> Session::feed(std::span<const int> ids, Logits wanted, const Observer& observer) {
  check(ids);
  ids_.insert(ids_.end(), ids.begin(), ids.end());
  // LongRoPE changes every frequency at once when the sequence outgrows the original context, voiding the cache.
  if (long_ropes_ != count_long_ropes()) cached_ = 0;
  long_ropes_ = count_long_ropes();

  const size_t first_row = size() - (wanted == Logits::kAll ? ids.size() : 1);
  std::span<const float> logits;
  while (cached_ < size()) {
    const size_t count = std::min(backend_->max_batch(), size() - cached_), end = cached_ + count;
    const size_t rows = end - std::clamp(first_row, cached_, end);
    // A batch that fails half-way leaves recurrent states unusable.
    const size_t position = std::exchange(cached_, 0);
    logits = backend_->forward({std::span(ids_).subspan(position, count), position, size(), rows});
    cached_ = end;
    if (!std::all_of(logits.begin(), logits.end(), [](float logit) { return std::isfinite(logit); }))
      fail("the model's output is not finite, so its weights are damaged; export it again");
    if (observer) observer(logits);
  }
  return logits.last(vocab_size());
}

void Session::truncate(size_t size) {
  ids_.resize(std::min(size, ids_.size()));
  if (cached_ > ids_.size()) cached_ = backend_->can_rewind() ? ids_.size() : 0;
}

}  // namespace weightcast
