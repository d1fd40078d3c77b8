#pragma once

#include <sstream>
#include <string_view>

#include "weightcast/engine.h"

namespace weightcast {

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

// Runs `work`, and puts `subject` before the message of any Error, so that the user learns where the fault is.
template <class Work>
auto about(std::string_view subject, Work work) {
  try {
    return work();
  } catch (const Error& error) {
    fail(subject, ": ", error.what());
  }
}

}  // namespace weightcast
