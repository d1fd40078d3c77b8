#include "cpu/kv_cache.h"

#include <algorithm>

namespace weightcast {

// A whole batch is stored before its first query runs, and may start anywhere in a page.
void KvCache::keep(size_t reach) {
  ring_ = std::max(ring_, reach ? ceil_div(reach, kPage) + kMaxBatch / kPage + 1 : SIZE_MAX);
}

void KvCache::store(ThreadPool& pool, size_t position, size_t tokens, const float* new_keys, const float* new_values) {
  const size_t needed = ceil_div(position + tokens, kPage);
  wrapped_ = needed > ring_;
  while (pages_.size() < std::min(needed, ring_)) {
    Buffer page;
    page.reserve(form.heads * head_floats());
    pages_.push_back(std::move(page));
  }
  const size_t count = form.heads * tokens, shares = tokens > 1 ? pool.size() : 1;
  pool.run(shares, [&](size_t share, size_t) {
    for (size_t index = count * share / shares; index < count * (share + 1) / shares; ++index) {
      const size_t head = index / tokens, token = index % tokens;
      const size_t page = (position + token) / kPage, slot = (position + token) % kPage;
      const float* key = new_keys + (token * form.heads + head) * form.key_dim;
      const Strided<float> stored = keys(page, head);
      if (form.values_in_keys) {
        std::copy_n(key, form.key_dim, stored[slot]);
        continue;
      }
      for (size_t i = 0; i < form.key_dim; ++i) stored[i][slot] = key[i];
      std::copy_n(new_values + (token * form.heads + head) * form.value_dim, form.value_dim, values(page, head)[slot]);
    }
  });
}

Strided<float> KvCache::keys(size_t page, size_t head) {
  return {pages_[page % ring_].data() + head * head_floats(), form.values_in_keys ? form.key_dim : kPage};
}

Strided<float> KvCache::values(size_t page, size_t head) {
  const Strided<float> start = keys(page, head);
  return form.values_in_keys ? start : Strided<float>{start.data + form.key_dim * kPage, form.value_dim};
}

}  // namespace weightcast
