#pragma once

#include <sstream>
#include <stdexcept>
#include <string_view>

namespace weightcast {

// A refused file, prompt or option. The message is meant for the user.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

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
