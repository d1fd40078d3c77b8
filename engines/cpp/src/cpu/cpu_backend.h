#pragma once

#include <memory>
#include <string_view>

#include "backend.h"
#include "model/decoder.h"

namespace weightcast {

// With 0 `threads` it uses every available processor, and with no name the fastest `kernels`.
std::unique_ptr<Backend> make_cpu_backend(const Decoder& decoder, size_t threads = 0, std::string_view kernels = {});

}  // namespace weightcast
