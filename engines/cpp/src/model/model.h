#pragma once

#include "model/container.h"
#include "model/decoder.h"

namespace weightcast {

// A checked view of the bytes of a .yalm file, which must outlive it. Any number of sessions can share one.
struct Model {
  // Reads either profile, and refuses a version, a feature or a value that it does not know.
  explicit Model(std::string_view bytes);

  const Container file;
  const Decoder decoder;
};

}  // namespace weightcast
