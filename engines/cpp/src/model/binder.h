#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "model/container.h"
#include "model/matrix.h"

namespace weightcast {

// Matrices stay in the file; the small vectors are copied out of it. What a model lacks is empty.
struct Linear {
  Matrix weight;
  std::vector<float> bias;
};

// How one version of the format stores its tensors.
struct Storage {
  Format format;                               // of most matrices
  Format exact_format;                         // of those that are never quantised
  std::map<std::string, std::string> renamed;  // the modules that it does not call as version 2 does
};

// Hands the tensors of a file to the parts of a model, and refuses one that is missing, contradicts the config, or
// belongs to no part. A module is a tensor's name without its layer and its ending, such as "attn.q".
class Binder {
 public:
  enum class Precision {
    kUsual,
    kFine,  // int8 in an int4 file: it is delicate, or its rows are read one by one
    kExact,
  };

  Binder(const Container& file, Storage storage) : file_(file), storage_(std::move(storage)) {}

  // The layer that modules belong to from now on, if any.
  void enter(std::optional<size_t> layer);

  std::vector<float> floats(const std::string& module, const char* ending, const Shape& shape);
  Linear linear(const std::string& module, size_t rows, size_t columns, bool bias = false,
                Precision precision = Precision::kUsual);
  // `count` layers that are stacked along a first axis.
  std::vector<Linear> linears(const std::string& module, size_t count, size_t rows, size_t columns, bool bias);
  void refuse_unclaimed() const;

 private:
  std::string_view claim(const std::string& module, const char* ending, const std::string& dtype, const Shape& shape);
  std::vector<Linear> stack(const std::string& module, Shape shape, bool bias, Format format);

  const Container& file_;
  Storage storage_;
  std::string prefix_ = "model.";
  std::set<std::string> claimed_;
};

}  // namespace weightcast
