#include "arguments.h"

#include <filesystem>
#include <fstream>
#include <sstream>

#include "base/error.h"

namespace weightcast {

const char kUsage[] = R"(Usage: weightcast-engine MODEL.yalm (-i TEXT | -f FILE) [OPTIONS]

  -m MODE      completion (the default), perplexity, or tokenize, which prints the ids
  -i TEXT      the prompt, or the text to score
  -f FILE      the same, from a file
  -n STEPS     the most tokens to generate; 0 or -1 runs to a stop token or the end of the context (default 256)
  -t NUMBER    temperature; 0 takes the likeliest token (default 1)
  -p NUMBER    top-p (default 1)
  -s SEED      makes sampling repeatable
  -T TOKENS    a context shorter than the model's
  -j THREADS   default: every available processor
  -k KERNELS   avx512-zen5, avx512-vnni, avx512, avx2, neon-dot, neon or portable (default: the fastest here)
  -d cpu       the device; there is no other

Example: weightcast-engine model.yalm -i "The capital of France is" -t 0 -n 20
)";

namespace {

template <class Number>
Number parse_number(const std::string& flag, const std::string& text, Number least) {
  std::istringstream stream(text);
  Number value{};
  if (!(stream >> value) || !stream.eof() || value < least)
    fail(flag, " takes a number of at least ", least, ", not '", text, "'");
  return value;
}

// Upstream takes any prefix of a mode's name.
Arguments::Mode parse_mode(std::string_view text) {
  int index = 0;
  for (std::string_view name : {"completion", "perplexity", "tokenize"}) {
    if (name.starts_with(text)) return Arguments::Mode(index);
    ++index;
  }
  fail("-m takes completion, perplexity or tokenize, not '", text, "'");
}

std::string read_text(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file || std::filesystem::is_directory(path)) fail(path, ": cannot be read");
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

void apply_option(const std::string& flag, const std::string& value, Arguments& arguments) {
  const auto count = [&](long long least) { return size_t(std::max(parse_number(flag, value, least), 0LL)); };
  switch (flag.size() == 2 ? flag[1] : '?') {
      // clang-format off
    case 'm': arguments.mode = parse_mode(value); break;
    case 'i': arguments.text = value; break;
    case 'f': arguments.text = read_text(value); break;
    case 'n': arguments.steps = count(-1) ? count(-1) : SIZE_MAX; break;
    case 't': arguments.temperature = parse_number(flag, value, 0.0); break;
    case 'p': arguments.top_p = parse_number(flag, value, 0.0); break;
    case 's': arguments.seed = count(0); break;
    case 'T': arguments.engine.context = count(0); break;
    case 'j': arguments.engine.threads = count(0); break;
    case 'k': arguments.engine.kernels = value; break;
    case 'd': if (value != "cpu") fail("-d ", value, ": this engine runs on the cpu only"); break;
    default: fail("unknown option ", flag, "; see --help");
      // clang-format on
  }
}

}  // namespace

Arguments parse_arguments(std::span<char* const> words) {
  Arguments arguments;
  int inputs = 0;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string word = words[i];
    if (word == "-h" || word == "--help") {
      arguments.mode = Arguments::Mode::kHelp;
      return arguments;
    }
    if (word.starts_with('-')) {
      if (++i == words.size()) fail(word, " needs a value; see --help");
      apply_option(word, words[i], arguments);
      inputs += word == "-i" || word == "-f";
    } else if (arguments.path.empty()) {
      arguments.path = word;
    } else {
      fail("unexpected argument '", word, "'; see --help");
    }
  }
  if (arguments.path.empty() || inputs != 1) fail("give a model, and one of -i TEXT and -f FILE; see --help");
  return arguments;
}

}  // namespace weightcast
