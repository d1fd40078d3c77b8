#pragma once

#include <vector>

#include "model/config.h"

namespace weightcast {

// A part that the model lacks is empty. Matrices stay in the file; the small vectors are copied out of it.

struct Linear {
  Matrix weight;
  std::vector<float> bias;
};

struct Norm {
  std::vector<float> gain, bias;
};

struct AttentionWeights {
  Norm norm, q_norm, k_norm, out_norm;
  Linear q, k, v, out;
};

struct Expert {
  Linear gate, up, down;
};

struct MlpWeights {
  Norm norm, out_norm;
  Linear router;
  std::vector<Expert> experts;  // one, where the MLP is no mixture
};

struct LayerWeights {
  AttentionWeights attention;
  MlpWeights mlp;
};

struct Weights {
  Matrix embed, positions;
  Linear project_in, project_out, head;
  Norm final_norm;
  std::vector<LayerWeights> layers;
};

// Refuses a tensor that is missing, contradicts the config, or belongs to no part of the model.
Weights bind_weights(const Container& file, const Config& config);

}  // namespace weightcast
