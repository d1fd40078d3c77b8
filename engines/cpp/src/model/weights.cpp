#include "model/weights.h"

#include <cstring>
#include <set>

#include "base/error.h"

namespace weightcast {
namespace {

std::string describe(const std::string& dtype, const Shape& shape) {
  std::string extents;
  for (size_t extent : shape) extents.append(extents.empty() ? "" : ", ").append(std::to_string(extent));
  return dtype + " [" + extents + "]";
}

class Binder {
 public:
  Binder(const Container& file, const Config& config) : file_(file), config_(config) {}

  Weights bind() {
    const size_t dim = config_.dim, table = config_.projected_from ? config_.projected_from : dim;
    Weights weights;
    weights.embed = matrix("model.embed", {config_.vocab_size, table}, config_.format);
    if (config_.learned_positions) weights.positions = matrix("model.positions", {config_.context, dim}, unquantized());
    if (config_.projected_from) {
      weights.project_in = linear("model.project_in", dim, table, false);
      weights.project_out = linear("model.project_out", table, dim, false);
    }
    for (const LayerConfig& layer : config_.layers) {
      const std::string prefix = "model.layers." + std::to_string(weights.layers.size());
      weights.layers.push_back({attention(prefix + ".attn", layer.attention), mlp(prefix, layer.mlp)});
    }
    if (config_.norm.final) weights.final_norm = norm("model.norm", dim);
    weights.head.weight =
        config_.tied ? weights.embed : matrix("model.output", {config_.vocab_size, table}, config_.format);
    if (config_.head_bias) weights.head.bias = floats("model.output.bias", {config_.vocab_size});
    for (const auto& [name, tensor] : file_.tensors())
      if (name.starts_with("model.") && !claimed_.contains(name))
        fail("the metadata gives the tensor ", name, " no use, and the model would be wrong without it");
    return weights;
  }

 private:
  Format unquantized() const { return config_.format == Format::kInt8 ? Format::kFp32 : config_.format; }

  std::string_view claim(const std::string& name, const std::string& dtype, const Shape& shape) {
    const StoredTensor& tensor = file_.tensor(name);
    if (tensor.dtype != dtype || tensor.shape != shape)
      fail(name, " is ", describe(tensor.dtype, tensor.shape), ", but the metadata implies ", describe(dtype, shape));
    claimed_.insert(name);
    return tensor.bytes;
  }

  std::vector<float> floats(const std::string& name, const Shape& shape) {
    const std::string_view bytes = claim(name, "F32", shape);
    std::vector<float> values(bytes.size() / sizeof(float));
    std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  }

  // Leading axes are folded into the rows.
  Matrix matrix(const std::string& name, Shape shape, Format format) {
    constexpr const char* kDtypes[] = {"F32", "F16", "BF16", "F8_E5M2", "I8"};
    const std::string_view bytes = claim(name + ".weight", kDtypes[int(format)], shape);
    Matrix result{format, 0, shape.back(), bytes.data(), nullptr};
    result.rows = bytes.size() / result.row_bytes();
    shape.back() = groups_in(shape.back());
    if (format == Format::kInt8) result.scales = claim(name + ".scale", "F32", shape).data();
    return result;
  }

  // One Linear for each of `experts` stacked along a first axis, or a single one if that is 0.
  std::vector<Linear> linears(const std::string& name, size_t experts, size_t rows, size_t columns, bool bias) {
    Shape shape = experts ? Shape{experts, rows, columns} : Shape{rows, columns};
    const Matrix stack = matrix(name, shape, config_.format);
    shape.pop_back();
    const std::vector<float> biases = bias ? floats(name + ".bias", shape) : std::vector<float>();
    std::vector<Linear> result;
    for (size_t first = 0; first < stack.rows; first += rows) {
      result.push_back({stack.slice(first, rows), {}});
      if (bias) result.back().bias.assign(biases.data() + first, biases.data() + first + rows);
    }
    return result;
  }

  Linear linear(const std::string& name, size_t rows, size_t columns, bool bias) {
    return linears(name, 0, rows, columns, bias).front();
  }

  Norm norm(const std::string& name, size_t width) {
    Norm result{floats(name + ".weight", {width}), {}};
    if (config_.norm.centered) result.bias = floats(name + ".bias", {width});
    if (config_.norm.offset)
      for (float& gain : result.gain) gain += 1;
    return result;
  }

  AttentionWeights attention(const std::string& name, const AttentionConfig& config) {
    const size_t dim = config_.dim, queries = config.heads * config.head_dim, keys = config.kv_heads * config.head_dim;
    AttentionWeights weights;
    weights.norm = norm(name + ".norm", dim);
    weights.q = linear(name + ".wq", queries, dim, config.qkv_bias);
    weights.k = linear(name + ".wk", keys, dim, config.qkv_bias);
    weights.v = linear(name + ".wv", keys, dim, config.qkv_bias);
    weights.out = linear(name + ".wo", dim, queries, config.out_bias);
    if (config.qk_norm) {
      weights.q_norm = norm(name + ".q_norm", config.head_dim);
      weights.k_norm = norm(name + ".k_norm", config.head_dim);
    }
    if (config_.norm.on_outputs) weights.out_norm = norm(name + ".out_norm", dim);
    return weights;
  }

  MlpWeights mlp(const std::string& layer, const MlpConfig& config) {
    const size_t dim = config_.dim;
    const std::string name = layer + ".mlp";
    MlpWeights weights;
    if (config_.norm.placement != Placement::kParallel) weights.norm = norm(name + ".norm", dim);
    if (config_.norm.on_outputs) weights.out_norm = norm(name + ".out_norm", dim);
    if (config.experts) weights.router.weight = matrix(layer + ".moegate", {config.experts, dim}, unquantized());
    const auto up = linears(name + ".w3", config.experts, config.width, dim, config.bias);
    const auto down = linears(name + ".w2", config.experts, dim, config.width, config.bias);
    const auto gate = config.gated ? linears(name + ".w1", config.experts, config.width, dim, config.bias)
                                   : std::vector<Linear>(up.size());
    for (size_t index = 0; index < up.size(); ++index) weights.experts.push_back({gate[index], up[index], down[index]});
    return weights;
  }

  const Container& file_;
  const Config& config_;
  std::set<std::string> claimed_;
};

}  // namespace

Weights bind_weights(const Container& file, const Config& config) { return Binder(file, config).bind(); }

}  // namespace weightcast
