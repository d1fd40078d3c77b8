#include "model/binder.h"

#include <cstring>

#include "base/error.h"

namespace weightcast {
namespace {

std::string describe(const std::string& dtype, const Shape& shape) {
  std::string extents;
  for (size_t extent : shape) extents.append(extents.empty() ? "" : ", ").append(std::to_string(extent));
  return dtype + " [" + extents + "]";
}

}  // namespace

void Binder::enter(std::optional<size_t> layer) {
  prefix_ = layer ? "model.layers." + std::to_string(*layer) + "." : "model.";
}

std::string_view Binder::claim(const std::string& module, const char* ending, const std::string& dtype,
                               const Shape& shape) {
  const auto renamed = storage_.renamed.find(module);
  const std::string name = prefix_ + (renamed == storage_.renamed.end() ? module : renamed->second) + "." + ending;
  const StoredTensor& tensor = file_.tensor(name);
  if (tensor.dtype != dtype || tensor.shape != shape)
    fail(name, " is ", describe(tensor.dtype, tensor.shape), ", but the metadata implies ", describe(dtype, shape));
  if (!claimed_.insert(name).second) fail("the metadata gives the tensor ", name, " two uses");
  return tensor.bytes;
}

std::vector<float> Binder::floats(const std::string& module, const char* ending, const Shape& shape) {
  const std::string_view bytes = claim(module, ending, "F32", shape);
  std::vector<float> values(bytes.size() / sizeof(float));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

// `shape` is [rows, columns] or [count, rows, columns].
std::vector<Linear> Binder::stack(const std::string& module, Shape shape, bool bias, Format format) {
  constexpr const char* kDtypes[] = {"F32", "F16", "BF16", "F8_E5M2", "I8", "U8"};
  const size_t row_axis = shape.size() - 2, rows = shape[row_axis], columns = shape.back();
  const size_t count = row_axis ? shape.front() : 1;
  const bool tiled = format == Format::kInt4;

  Shape stored = shape;
  if (tiled) stored[row_axis] = ceil_div(rows, kBlockRows), stored.back() = tile_bytes(columns);
  Matrix all{format, 0, columns, claim(module, "weight", kDtypes[int(format)], stored).data()};
  shape.back() = groups_in(columns);
  if (format == Format::kInt8) all.scales = claim(module, "scale", "F32", shape).data();
  shape.pop_back();
  const std::vector<float> biases = bias ? floats(module, "bias", shape) : std::vector<float>();

  std::vector<Linear> result(count);
  for (size_t index = 0; index < count; ++index) {
    result[index].weight = all.slice(index * (tiled ? round_up(rows, kBlockRows) : rows), rows);
    if (bias) result[index].bias.assign(biases.data() + index * rows, biases.data() + (index + 1) * rows);
  }
  return result;
}

Linear Binder::linear(const std::string& module, size_t rows, size_t columns, bool bias, Precision precision) {
  Format format = precision == Precision::kExact ? storage_.exact_format : storage_.format;
  if (precision == Precision::kFine && format == Format::kInt4) format = Format::kInt8;
  return stack(module, {rows, columns}, bias, format).front();
}

std::vector<Linear> Binder::linears(const std::string& module, size_t count, size_t rows, size_t columns, bool bias) {
  return stack(module, {count, rows, columns}, bias, storage_.format);
}

void Binder::refuse_unclaimed() const {
  for (const auto& [name, tensor] : file_.tensors())
    if (name.starts_with("model.") && !claimed_.contains(name))
      fail("the metadata gives the tensor ", name, " no use, and the model would be wrong without it");
}

}  // namespace weightcast
