#include "model/parts/recurrent.h"

#include "base/error.h"

namespace weightcast {

void Convolution::bind(Binder& binder, const std::string& module, size_t channel_count) {
  channels = channel_count;
  const std::vector<float> stored = binder.floats(module, "weight", {channels, width});
  taps.resize(stored.size());
  for (size_t i = 0; i < stored.size(); ++i) taps[i % width * channels + i / width] = stored[i];
  if (has_bias) bias = binder.floats(module, "bias", {channels});
}

void Mamba2::bind(Binder& binder, size_t dim) {
  const size_t width = heads * head_dim;
  if (heads % groups || width % norm_groups) fail(heads, " Mamba heads do not make equal groups");
  conv.bind(binder, "mamba.conv", width + 2 * groups * state_size);
  in = binder.linear("mamba.in", width + conv.channels + heads, dim, bias);
  step_bias = binder.floats("mamba.step", "bias", {heads});
  decay = binder.floats("mamba.decay", "weight", {heads});
  skip = binder.floats("mamba.skip", "weight", {heads});
  norm = norm.bound(binder, "mamba.gated_norm", width);
  out = binder.linear("mamba.out", dim, width, bias);
}

void DeltaNet::bind(Binder& binder, size_t dim) {
  if (value_heads % key_heads) fail(value_heads, " value heads cannot share ", key_heads, " key heads evenly");
  const size_t keys = key_heads * key_dim, values = value_heads * value_dim;
  q = binder.linear("delta.q", keys, dim);
  k = binder.linear("delta.k", keys, dim);
  v = binder.linear("delta.v", values, dim);
  gate = binder.linear("delta.gate", values, dim);
  beta = binder.linear("delta.beta", value_heads, dim, false, Binder::Precision::kFine);
  step = binder.linear("delta.step", value_heads, dim, true, Binder::Precision::kFine);
  decay = binder.floats("delta.decay", "weight", {value_heads});
  conv.bind(binder, "delta.conv", 2 * keys + values);
  norm = norm.bound(binder, "delta.gated_norm", value_dim);
  out = binder.linear("delta.out", dim, values);
}

void ShortConv::bind(Binder& binder, size_t dim) {
  in = binder.linear("short_conv.in", 3 * dim, dim, conv.has_bias);
  conv.bind(binder, "short_conv.conv", dim);
  out = binder.linear("short_conv.out", dim, dim, conv.has_bias);
}

}  // namespace weightcast
