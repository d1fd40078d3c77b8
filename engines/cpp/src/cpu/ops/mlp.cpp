#include "cpu/ops/mlp.h"

#include <algorithm>

#include "cpu/elementwise.h"

namespace weightcast {
namespace {

// One token's values between the projections. They end up in `up`.
struct Inner {
  const Mlp* mlp;
  float *gate, *up;
};

void activate_inner(const Kernels& kernels, const Inner& inner) {
  const Mlp& mlp = *inner.mlp;
  if (!mlp.gated) return activate(kernels, mlp.activation, inner.up, mlp.width);
  if (mlp.limit)
    for (size_t i = 0; i < mlp.width; ++i) inner.gate[i] = std::min(inner.gate[i], mlp.limit);
  clip(inner.up, mlp.width, mlp.limit);
  activate(kernels, mlp.activation, inner.gate, mlp.width);
  const float offset = mlp.up_offset;
  for (size_t i = 0; i < mlp.width; ++i) inner.up[i] = (inner.up[i] + offset) * inner.gate[i];
}

class MlpOp final : public CpuOp {
 public:
  MlpOp(const Mlp& part, Workspace& space) : part_(part), space_(space) {}

  bool mixes_tokens() const override { return false; }
  void run(const Step& step, const float* x, float* out) override { run_mlps(space_, {{part_, x, step.tokens, out}}); }

 private:
  const Mlp& part_;
  Workspace& space_;
};

class LayerInputGateOp final : public CpuOp {
 public:
  LayerInputGateOp(const LayerInputGate& part, Workspace& space, size_t layer)
      : part_(part), space_(space), layer_(layer) {}

  bool mixes_tokens() const override { return false; }

  void run(const Step& step, const float* x, float* out) override {
    Scratch scratch(space_);
    const auto gate = scratch.results(part_.gate, step.tokens);
    space_.matmul.run({{part_.gate, x, step.tokens, gate.data}});
    space_.for_each(step.tokens, [&](size_t token) {
      activate(space_.kernels, part_.activation, gate[token], part_.width);
      multiply_by(step.layer_inputs[token] + layer_ * part_.width, gate[token], part_.width);
    });
    space_.matmul.run({{part_.out, gate.data, step.tokens, out}});
  }

 private:
  const LayerInputGate& part_;
  Workspace& space_;
  size_t layer_;
};

}  // namespace

void run_mlps(Workspace& space, const std::vector<MlpCall>& calls) {
  size_t floats = 0;
  for (const MlpCall& call : calls) floats += call.tokens * call.mlp.width;
  Scratch scratch(space);
  float *gate = scratch.rows(1, floats).data, *up = scratch.rows(1, floats).data;

  std::vector<Matmul::Product> widening, narrowing;
  std::vector<Inner> inners;
  for (const auto& [mlp, x, tokens, out] : calls) {
    widening.push_back({mlp.gate, x, tokens, gate});
    widening.push_back({mlp.up, x, tokens, up});
    narrowing.push_back({mlp.down, up, tokens, out});
    for (size_t token = 0; token < tokens; ++token, gate += mlp.width, up += mlp.width)
      inners.push_back({&mlp, gate, up});
  }
  space.matmul.run(widening);
  space.for_each(inners.size(), [&](size_t index) { activate_inner(space.kernels, inners[index]); });
  space.matmul.run(narrowing);
}

std::unique_ptr<CpuOp> make_op(const Mlp& part, Workspace& space, size_t) {
  return std::make_unique<MlpOp>(part, space);
}

std::unique_ptr<CpuOp> make_op(const LayerInputGate& part, Workspace& space, size_t layer) {
  return std::make_unique<LayerInputGateOp>(part, space, layer);
}

}  // namespace weightcast
