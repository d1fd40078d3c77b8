#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace weightcast {

using Shape = std::vector<size_t>;

struct StoredTensor {
  std::string dtype;
  Shape shape;
  std::string_view bytes;
};

// The safetensors layer of a .yalm file. Every tensor is checked to lie within the file and to fill its shape.
class Container {
 public:
  explicit Container(std::string_view file);

  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  const StoredTensor& tensor(const std::string& name) const;

  bool has_metadata(std::string_view key) const { return metadata_.find(key); }
  const std::string& metadata(std::string_view key) const;

 private:
  Json metadata_;
  std::map<std::string, StoredTensor> tensors_;
};

}  // namespace weightcast
