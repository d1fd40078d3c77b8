// weightcast's engine for .yalm files. This header and sampler.h are all that a program needs.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace weightcast {

class Backend;
struct Decoder;

// A refused file, prompt or option. The message is meant for the user.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  // A plain prompt gets the BOS token if the model wants one. Text from a chat template has its own.
  virtual std::vector<int> encode(std::string_view text, bool plain_prompt = true) const = 0;
  // What a token prints as: part of a character sometimes, and nothing if it is special.
  virtual const std::string& bytes(int id) const = 0;
  virtual const std::vector<int>& stop_ids() const = 0;
  // Why the ids may differ from those that the model was trained on. Empty if they do not.
  virtual const std::string& caveat() const = 0;
};

// One growing sequence of tokens. One thread at a time may use it.
class Session {
 public:
  // Called after each batch with the rows of logits that it gave, which may be none.
  using Observer = std::function<void(std::span<const float>)>;
  enum class Logits { kLast, kAll };

  Session(const Decoder& decoder, std::unique_ptr<Backend> backend, size_t context = 0);
  ~Session();

  size_t vocab_size() const;
  size_t context() const { return context_; }
  size_t size() const { return ids_.size(); }
  // What it has allocated so far for keys, values and recurrent states.
  size_t cache_bytes() const;

  // Appends `ids`, and returns the logits after the last one, valid until the next call.
  std::span<const float> feed(std::span<const int> ids, Logits wanted = Logits::kLast, const Observer& observer = {});
  // Forgets all but the first `size` tokens. If a layer cannot step back, the next feed runs those again.
  void truncate(size_t size);

 private:
  void check(std::span<const int> ids) const;
  size_t count_long_ropes() const;

  const Decoder& decoder_;
  std::unique_ptr<Backend> backend_;
  size_t context_;
  std::vector<int> ids_;
  size_t cached_ = 0;      // how many of ids_ the back end holds
  size_t long_ropes_ = 0;  // how many ropes had their long factors when it got them
};

struct EngineOptions {
  size_t threads = 0;   // 0: every available processor
  size_t context = 0;   // 0: the model's. The cache grows with use, so that costs nothing
  std::string kernels;  // empty: the fastest that the processor has
};

// One mapped file, its tokenizer, and one session on the CPU.
class Engine {
  struct Loaded;
  std::unique_ptr<const Loaded> loaded_;

 public:
  explicit Engine(const std::string& path, const EngineOptions& options = {});
  ~Engine();

  const Tokenizer& tokenizer;
  Session session;
};

}  // namespace weightcast
