#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend.h"
#include "model/config.h"

namespace weightcast {

// One growing sequence of tokens on a back end.
class Session {
 public:
  // Called after each batch with the rows of logits that it gave, which may be none.
  using Observer = std::function<void(std::span<const float>)>;
  enum class Logits { kLast, kAll };

  // A `context` of 0 is the longest that the model allows. The cache grows with use, so that costs nothing.
  Session(const Config& config, std::unique_ptr<Backend> backend, size_t context = 0);

  size_t context() const { return context_; }
  size_t size() const { return ids_.size(); }

  // Appends `ids`, and returns the logits after the last one, valid until the next call.
  std::span<const float> feed(std::span<const int> ids, Logits wanted = Logits::kLast, const Observer& observer = {});
  // Forgets all but the first `size` tokens.
  void truncate(size_t size);

 private:
  void check(std::span<const int> ids) const;
  bool uses_long_rope(size_t length) const;

  const Config& config_;
  std::unique_ptr<Backend> backend_;
  size_t context_;
  std::vector<int> ids_;
  size_t cached_ = 0;  // how many of ids_ the back end holds
  bool cached_with_long_rope_ = false;
};

}  // namespace weightcast
