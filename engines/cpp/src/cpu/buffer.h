#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace weightcast {

// Scratch floats on a cache-line boundary: a vector load that straddles two lines costs two.
class Buffer {
 public:
  // Room for `count` floats. Growing turns the content into zeros, whose pages are made by the first thread to use
  // them.
  float* reserve(size_t count) {
    if (size_ < count + kSlack) {
      auto* larger = static_cast<float*>(std::calloc(count + kSlack, sizeof(float)));
      if (!larger) throw std::bad_alloc();
      storage_.reset(larger);
      size_ = count + kSlack;
    }
    return data();
  }

  float* data() { return storage_.get() + -reinterpret_cast<uintptr_t>(storage_.get()) / sizeof(float) % kSlack; }

 private:
  static constexpr size_t kSlack = 64 / sizeof(float);
  std::unique_ptr<float, void (*)(void*)> storage_{nullptr, std::free};
  size_t size_ = 0;
};

}  // namespace weightcast
