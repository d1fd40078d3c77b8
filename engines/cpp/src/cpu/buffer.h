#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace weightcast {

// Scratch floats on a cache-line boundary: a vector load that straddles two lines costs two.
class Buffer {
 public:
  // Room for `count` floats. Growing loses the content.
  float* reserve(size_t count) {
    if (storage_.size() < count + kSlack) storage_.assign(count + kSlack, 0);
    return data();
  }

  float* data() { return storage_.data() + -reinterpret_cast<uintptr_t>(storage_.data()) / sizeof(float) % kSlack; }

 private:
  static constexpr size_t kSlack = 64 / sizeof(float);
  std::vector<float> storage_;
};

}  // namespace weightcast
