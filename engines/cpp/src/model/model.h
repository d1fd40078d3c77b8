#pragma once

#include "model/config.h"
#include "model/container.h"
#include "model/weights.h"

namespace weightcast {

// A checked view of the bytes of a .yalm file, which must outlive it. Any number of sessions can share one.
struct Model {
  explicit Model(std::string_view bytes)
      : file(bytes), config(read_config(file)), weights(bind_weights(file, config)) {}

  const Container file;
  const Config config;
  const Weights weights;
};

}  // namespace weightcast
