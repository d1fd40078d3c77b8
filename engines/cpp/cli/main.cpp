// weightcast-engine: results go to stdout, and timings and messages to stderr.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <iostream>

#include "arguments.h"
#include "base/error.h"
#include "weightcast/sampler.h"

namespace weightcast {
namespace {

using Clock = std::chrono::steady_clock;

void report_rate(const char* what, size_t tokens, Clock::duration time) {
  if (!tokens) return;
  std::fprintf(stderr, "%s: %zu tokens, %.1f tokens/s\n", what, tokens,
               double(tokens) / std::chrono::duration<double>(time).count());
}

void complete(Engine& engine, const std::vector<int>& prompt, const Arguments& arguments) {
  Sampler sampler(arguments.temperature, arguments.top_p, arguments.seed.value_or(std::random_device()()));
  const std::vector<int>& stops = engine.tokenizer.stop_ids();
  Session& session = engine.session;
  const auto start = Clock::now();
  std::span<const float> logits = session.feed(prompt);
  const auto first_token = Clock::now();
  bool full = false;
  for (size_t step = 1;; ++step) {
    const int id = sampler.sample(logits);
    if (std::find(stops.begin(), stops.end(), id) != stops.end()) break;
    std::cout << engine.tokenizer.bytes(id) << std::flush;
    if (step == arguments.steps || (full = session.size() == session.context())) break;
    logits = session.feed({&id, 1});
  }
  std::cout << std::endl;
  if (full) std::cerr << "stopped: the context of " << session.context() << " tokens is full\n";
  report_rate("prompt", prompt.size(), first_token - start);
  report_rate("decoding", session.size() - prompt.size(), Clock::now() - first_token);
}

void score(Engine& engine, const std::vector<int>& ids) {
  if (ids.size() < 2) fail("perplexity needs a text of at least two tokens");
  const size_t width = engine.session.vocab_size();
  const auto start = Clock::now();
  double loss = 0;
  size_t next = 1;
  engine.session.feed(ids, Session::Logits::kAll, [&](std::span<const float> rows) {
    for (; !rows.empty() && next < ids.size(); rows = rows.subspan(width))
      loss -= log_probability(rows.first(width), ids[next++]);
  });
  std::printf("perplexity: %.4f\n", std::exp(loss / double(ids.size() - 1)));
  report_rate("text", ids.size(), Clock::now() - start);
}

void run(const Arguments& arguments) {
  using enum Arguments::Mode;
  if (arguments.mode == kHelp) return void(std::cout << kUsage);
  Engine engine(arguments.path, arguments.engine);
  if (const std::string& caveat = engine.tokenizer.caveat(); !caveat.empty())
    std::cerr << "warning: tokenising by longest match, which costs accuracy, because " << caveat << '\n';
  const std::vector<int> ids = engine.tokenizer.encode(arguments.text);
  if (arguments.mode == kCompletion) return complete(engine, ids, arguments);
  if (arguments.mode == kPerplexity) return score(engine, ids);
  for (size_t i = 0; i < ids.size(); ++i) std::cout << (i ? " " : "") << ids[i];
  std::cout << '\n';
}

}  // namespace
}  // namespace weightcast

int main(int argc, char** argv) {
  try {
    weightcast::run(weightcast::parse_arguments({argv + 1, argv + argc}));
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return dynamic_cast<const weightcast::Error*>(&error) ? 2 : 1;
  }
}
