#pragma once

#include <cstddef>
#include <span>

namespace weightcast {

// The seam between the engine and a device. A back end owns the key-value cache and whatever copy of the weights it
// needs; loading, tokenising, batching and sampling happen above it, and only ids and logits cross it.
class Backend {
 public:
  struct Batch {
    std::span<const int> ids;  // valid, and at most max_batch() of them
    size_t position;           // of the first; the cache is good up to here, and is overwritten from here on
    size_t sequence_length;    // once the whole prompt is in: some kinds of rope scaling depend on it
    size_t logit_rows;         // how many of the last ids need logits
  };

  virtual ~Backend() = default;
  virtual size_t max_batch() const = 0;
  // Returns [logit_rows, vocab_size], valid until the next call.
  virtual std::span<const float> forward(const Batch& batch) = 0;
};

}  // namespace weightcast
