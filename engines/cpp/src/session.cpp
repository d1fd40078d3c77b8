#include "session.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace weightcast {
namespace {

// Dynamic rope scaling only begins where the declared context ends.
size_t longest_context(const Config& config) {
  const Rope& rope = config.layers.front().attention.rope;
  if (rope.scaling != Rope::Scaling::kDynamic || config.learned_positions) return config.context;
  return std::max(config.context, size_t(std::min(rope.factor * double(rope.original_context), 1e9)));
}

}  // namespace

Session::Session(const Config& config, std::unique_ptr<Backend> backend, size_t context)
    : config_(config), backend_(std::move(backend)), context_(context ? context : longest_context(config)) {
  if (context_ > longest_context(config))
    fail("a context of ", context_, " tokens exceeds the model's ", longest_context(config));
}

void Session::check(std::span<const int> ids) const {
  if (ids.empty()) fail("the prompt is empty, and this model has no token to begin with");
  if (size() + ids.size() > context_)
    fail("the prompt has ", size() + ids.size(), " tokens, but the context holds ", context_, "; shorten it");
  for (int id : ids)
    if (id < 0 || size_t(id) >= config_.vocab_size)
      fail("token ", id, " is not among the model's ", config_.vocab_size, " embeddings");
}

bool Session::uses_long_rope(size_t length) const {
  return std::any_of(config_.layers.begin(), config_.layers.end(), [&](const LayerConfig& layer) {
    return layer.attention.rope.scaling == Rope::Scaling::kLongRope && length > layer.attention.rope.original_context;
  });
}

std::span<const float> Session::feed(std::span<const int> ids, Logits wanted, const Observer& observer) {
  check(ids);
  ids_.insert(ids_.end(), ids.begin(), ids.end());
  // LongRoPE changes every frequency at once when the sequence outgrows the original context, voiding the cache.
  if (std::exchange(cached_with_long_rope_, uses_long_rope(size())) != uses_long_rope(size())) cached_ = 0;

  const size_t first_row = size() - (wanted == Logits::kAll ? ids.size() : 1);
  std::span<const float> logits;
  while (cached_ < size()) {
    const size_t count = std::min(backend_->max_batch(), size() - cached_), end = cached_ + count;
    const size_t rows = end - std::clamp(first_row, cached_, end);
    logits = backend_->forward({std::span(ids_).subspan(cached_, count), cached_, size(), rows});
    cached_ = end;
    if (!std::all_of(logits.begin(), logits.end(), [](float logit) { return std::isfinite(logit); }))
      fail("the model's output is not finite, so its weights are damaged; export it again");
    if (observer) observer(logits);
  }
  return logits.last(config_.vocab_size);
}

void Session::truncate(size_t size) {
  ids_.resize(std::min(size, ids_.size()));
  cached_ = std::min(cached_, ids_.size());
}

}  // namespace weightcast
