#pragma once

#include <string>
#include <string_view>

namespace weightcast {

// A file mapped read-only for as long as this object lives.
class MappedFile {
 public:
  explicit MappedFile(const std::string& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view bytes() const { return {static_cast<const char*>(data_), size_}; }

  // Reads the file in order, which is faster than the scattered page faults of a first prompt. It does nothing to a
  // file of over half the memory.
  void preload() const;

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace weightcast
