#include "weightcast/engine.h"

#include "base/error.h"
#include "base/mapped_file.h"
#include "cpu/cpu_backend.h"
#include "model/model.h"
#include "text/tokenizer.h"

namespace weightcast {

struct Engine::Loaded {
  explicit Loaded(const std::string& path)
      : file(path),
        model(about(path, [&] { return Model(file.bytes()); })),
        tokenizer(about(path, [&] { return FileTokenizer(model.file, model.decoder.embedding.vocab_size); })) {}

  const MappedFile file;
  const Model model;
  const FileTokenizer tokenizer;
};

Engine::Engine(const std::string& path, const EngineOptions& options)
    : loaded_(std::make_unique<Loaded>(path)),
      tokenizer(loaded_->tokenizer),
      session(loaded_->model.decoder, make_cpu_backend(loaded_->model.decoder, options.threads, options.kernels),
              options.context) {
  loaded_->file.preload();
}

Engine::~Engine() = default;

}  // namespace weightcast
