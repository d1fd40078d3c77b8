#pragma once

#include <functional>
#include <string>

#include "base/json.h"

namespace weightcast {

using Normalizer = std::function<std::u32string(std::u32string)>;

// From the "normalizer" of a tokenizer.json, which may be absent.
Normalizer read_normalizer(const Json* spec);

}  // namespace weightcast
