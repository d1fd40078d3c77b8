#pragma once

#include <vector>

#include "cpu/buffer.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

namespace weightcast {

// The most tokens that run at once.
inline constexpr size_t kMaxBatch = 128;

// One layer's keys and values, in pages that never move. Where queries only reach back so far, the pages form a ring.
class KvCache {
 public:
  static constexpr size_t kPage = 64;  // positions

  struct Form {
    size_t heads, key_dim, value_dim;
    bool values_in_keys;  // a value is then the start of its key, and is not stored again
  };

  explicit KvCache(const Form& shape) : form(shape) {}

  // Keeps what a query needs that sees `reach` positions, its own included. 0 is all.
  void keep(size_t reach);
  // keys[tokens, heads, key_dim] and values[tokens, heads, value_dim].
  void store(ThreadPool& pool, size_t position, size_t tokens, const float* keys, const float* values);

  // [key_dim, kPage], so that scores, like results, are a weighted sum of rows. With values_in_keys, [kPage, key_dim].
  Strided<float> keys(size_t page, size_t head);
  // [kPage, value_dim]
  Strided<float> values(size_t page, size_t head);

  bool holds_all() const { return !wrapped_; }
  size_t bytes() const { return pages_.size() * form.heads * head_floats() * sizeof(float); }

  const Form form;

 private:
  size_t head_floats() const { return kPage * (form.key_dim + (form.values_in_keys ? 0 : form.value_dim)); }

  std::vector<Buffer> pages_;
  size_t ring_ = 0;  // pages
  bool wrapped_ = false;
};

}  // namespace weightcast
