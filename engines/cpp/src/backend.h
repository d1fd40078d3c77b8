#pragma once

#include <cstddef>
#include <span>

namespace weightcast {

// The seam between the engine and a device. A back end owns the caches and whatever copy of the weights it
// needs; loading, tokenising, batching and sampling happen above it, and only ids and logits cross it.
class Backend {
 public:
  struct Batch {
    std::span<const int> ids;  // valid, and at most max_batch() of them
    size_t position;           // of the first; 0, or where the last batch ended, or anywhere before if can_rewind()
    size_t sequence_length;    // once the whole prompt is in: some kinds of rope scaling depend on it
    size_t logit_rows;         // how many of the last ids need logits
  };

  virtual ~Backend() = default;
  virtual size_t max_batch() const = 0;
  // False if a layer has a recurrent state, or has dropped keys that left its window.
  virtual bool can_rewind() const = 0;
  virtual size_t cache_bytes() const = 0;
  // Returns [logit_rows, vocab_size], valid until the next call.
  virtual std::span<const float> forward(const Batch& batch) = 0;
};

}  // namespace weightcast
