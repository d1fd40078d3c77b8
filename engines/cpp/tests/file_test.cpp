#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/mapped_file.h"
#include "check.h"
#include "cpu/cpu_backend.h"
#include "cpu/kernels.h"
#include "model/model.h"
#include "text/tokenizer.h"

namespace weightcast::testing {

bool near(std::span<const float> a, std::span<const float> b, float tolerance) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [&](float x, float y) { return std::abs(x - y) < tolerance; });
}

// Loads and runs `bytes` from the heap, where the sanitizer sees every stray read. Returns false if they are refused.
bool runs(std::string_view bytes) {
  const std::vector<char> copy(bytes.begin(), bytes.end());
  try {
    const Model model({copy.data(), copy.size()});
    const FileTokenizer tokenizer(model.file, model.decoder.embedding.vocab_size);
    Session(model.decoder, make_cpu_backend(model.decoder, 1)).feed(tokenizer.encode("the é"));
    return true;
  } catch (const Error&) {
    return false;
  }
}

TEST(every_code_path_agrees_in_batches_and_in_steps) {
  for (const std::string& path : model_paths) {
    // Rounding inputs to int8 makes much of a last bit, so only the kernels' own test is strict for int4.
    const bool int4 = Container(MappedFile(path).bytes()).metadata("dtype") == "int4+ext";
    std::vector<int> ids(70);
    for (size_t i = 0; i < ids.size(); ++i) ids[i] = int(i * 7 % 23);
    Engine reference(path, {1, 0, "portable"});
    const auto expected = reference.session.feed(ids);
    for (const Kernels* kernels : supported_kernels()) {
      Engine engine(path, {3, ids.size(), std::string(kernels->name)});
      engine.session.feed(std::span(ids).first(66), Session::Logits::kAll);
      engine.session.truncate(60);
      engine.session.feed(std::span(ids).subspan(60, 9));
      CHECK(near(engine.session.feed(std::span(ids).last(1)), expected, int4 ? 0.3f : 1e-3f));
      CHECK_REFUSED(engine.session.feed(std::span(ids).last(1)), "the context holds 70");
    }
  }
}

TEST(a_file_cut_anywhere_is_refused) {
  for (const std::string& path : model_paths) {
    const MappedFile file(path);
    CHECK(runs(file.bytes()));
    for (size_t size = 0; size < file.bytes().size(); size += 1 + size / 2) CHECK(!runs(file.bytes().substr(0, size)));
    CHECK(!runs(file.bytes().substr(0, file.bytes().size() - 1)));
  }
}

// Half of the mutations put an extreme value in place of a number of the metadata, and leave the JSON sound.
std::string mutated(std::string_view file, std::mt19937& random) {
  constexpr const char* kNumbers[] = {"0",    "1",   "2", "3", "-1", "65", "1073741824", "18446744073709551616",
                                      "1e38", "null"};
  uint64_t size;
  std::memcpy(&size, file.data(), sizeof size);
  std::string header(file.substr(sizeof size, size));
  const std::string data(file.substr(sizeof size + size));
  if (const auto kind = random() % 4; kind < 3) {
    const size_t range = kind ? header.find("\"shape\"") : header.size();
    const size_t at = std::min(header.find_first_of("0123456789", random() % range), header.size() - 1);
    header.replace(at, header.find_first_not_of("0123456789.", at) - at, kNumbers[random() % std::size(kNumbers)]);
    size = header.size();
    return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data;
  }
  std::string bytes(file);
  for (int flips = 0; flips < 2; ++flips) bytes[random() % bytes.size()] = char(random());
  return bytes;
}

TEST(a_damaged_file_is_refused_or_runs_but_never_crashes) {
  std::mt19937 random(3);
  for (const std::string& path : model_paths) {
    const MappedFile file(path);
    constexpr int kTrials = 60;
    int accepted = 0;
    for (int trial = 0; trial < kTrials; ++trial) accepted += runs(mutated(file.bytes(), random));
    CHECK(0 < accepted && accepted < kTrials);
  }
}

}  // namespace weightcast::testing
