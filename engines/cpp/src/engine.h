#pragma once

#include <string>

#include "base/error.h"
#include "base/mapped_file.h"
#include "cpu/cpu_backend.h"
#include "model/model.h"
#include "session.h"
#include "text/tokenizer.h"

namespace weightcast {

struct EngineOptions {
  size_t threads = 0;   // 0: every available processor
  size_t context = 0;   // 0: the model's
  std::string kernels;  // empty: the fastest that the processor has
};

// The usual assembly of the library's parts: one file, its tokenizer, and one session on the CPU.
struct Engine {
  explicit Engine(const std::string& path, const EngineOptions& options = {})
      : file(path),
        model(about(path, [&] { return Model(file.bytes()); })),
        tokenizer(about(path, [&] { return Tokenizer(model.file, model.config.vocab_size); })),
        session(model.config, make_cpu_backend(model, options.threads, options.kernels), options.context) {}

  const MappedFile file;
  const Model model;
  const Tokenizer tokenizer;
  Session session;
};

}  // namespace weightcast
