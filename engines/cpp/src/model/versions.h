// The readers of each version's metadata. They give a decoder's settings, without its tensors.
#pragma once

#include "model/decoder.h"
#include "model/fields.h"

namespace weightcast {

Decoder read_upstream(const Container& file);
Decoder read_version1(const Container& file);
Decoder read_version2(const Container& file);

Storage version1_storage(Format format);  // upstream's too
Storage version2_storage(Format format);

// Version 2 spells these as version 1 does, and may add keys.
Activation read_activation(Fields& fields);
Rope read_version1_rope(Fields& fields);
Attention read_version1_attention_keys(Fields& fields);  // all but rope and qk_norm
Mlp read_version1_mlp_keys(Fields& fields);              // all but experts

}  // namespace weightcast
