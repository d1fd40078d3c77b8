#pragma once

#include <memory>

#include "cpu/workspace.h"
#include "model/decoder.h"

namespace weightcast {

// The tokens that are being run.
struct Step {
  size_t position, tokens, sequence_length;
  Strided<const float> layer_inputs;  // [tokens, layers, width], if the model has per-layer embeddings
};

// The arithmetic of one op of one layer, and what it remembers of the sequence.
class CpuOp {
 public:
  virtual ~CpuOp() = default;

  // x and out are [tokens, dim], and apart. A step at position 0 begins a new sequence.
  virtual void run(const Step& step, const float* x, float* out) = 0;
  // Whether later tokens depend on what it does with earlier ones.
  virtual bool mixes_tokens() const { return true; }
  // Of its recurrent state. Keys and values are in the workspace.
  virtual size_t state_bytes() const { return 0; }
};

std::unique_ptr<CpuOp> make_op(const Attention& part, Workspace& space, size_t layer);
std::unique_ptr<CpuOp> make_op(const LatentAttention& part, Workspace& space, size_t layer);
std::unique_ptr<CpuOp> make_op(const Mlp& part, Workspace& space, size_t layer);
std::unique_ptr<CpuOp> make_op(const Experts& part, Workspace& space, size_t layer);
std::unique_ptr<CpuOp> make_op(const LayerInputGate& part, Workspace& space, size_t layer);
std::unique_ptr<CpuOp> make_op(const Mamba2& part, Workspace& space, size_t layer);
std::unique_ptr<CpuOp> make_op(const DeltaNet& part, Workspace& space, size_t layer);
std::unique_ptr<CpuOp> make_op(const ShortConv& part, Workspace& space, size_t layer);

}  // namespace weightcast
