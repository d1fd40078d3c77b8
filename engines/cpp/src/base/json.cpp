#include "base/json.h"

#include <charconv>
#include <cmath>
#include <locale>

#include "base/error.h"
#include "base/utf8.h"

namespace weightcast {

class Json::Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  Json document() {
    check_size();
    Json json = value(0);
    skip_space();
    if (at_ != text_.size()) malformed();
    return json;
  }

 private:
  static constexpr int kMaxDepth = 64, kMaxValues = 1 << 22;

  [[noreturn]] void malformed() const { fail("malformed JSON at byte ", at_); }

  // Building the values up to the limit would take a second.
  void check_size() const {
    int values = 0;
    bool quoted = false;
    for (size_t at = 0; at < text_.size(); at++) {
      const char c = text_[at];
      quoted ^= c == '"';
      at += c == '\\';
      if (!quoted && (c == ',' || c == '[' || c == '{') && ++values > kMaxValues)
        fail("JSON with more than ", kMaxValues, " values");
    }
  }

  void skip_space() { at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size()); }

  bool accept(std::string_view word) {
    skip_space();
    if (!text_.substr(at_).starts_with(word)) return false;
    at_ += word.size();
    return true;
  }

  void expect(std::string_view word) {
    if (!accept(word)) malformed();
  }

  char next() {
    if (at_ == text_.size()) malformed();
    return text_[at_++];
  }

  Json value(int depth) {
    if (depth > kMaxDepth) fail("JSON nested more than ", kMaxDepth, " deep");
    Json json;
    if (accept("\""))
      json.value_ = string();
    else if (accept("["))
      json.value_ = array(depth + 1);
    else if (accept("{"))
      json.value_ = object(depth + 1);
    else if (accept("true"))
      json.value_ = true;
    else if (accept("false"))
      json.value_ = false;
    else if (!accept("null"))
      json.value_ = number();
    return json;
  }

  Array array(int depth) {
    Array items;
    while (!accept("]")) {
      if (!items.empty()) expect(",");
      items.push_back(value(depth));
    }
    return items;
  }

  Object object(int depth) {
    Object members;
    while (!accept("}")) {
      if (!members.empty()) expect(",");
      expect("\"");
      std::string key = string();
      expect(":");
      members.push_back({std::move(key), value(depth)});
    }
    return members;
  }

  double number() {
    const auto digits = text_.substr(at_, text_.find_first_not_of("0123456789+-.eE", at_) - at_);
    const char* end = digits.data() + digits.size();
    long long whole = 0;
    const auto [stop, error] = std::from_chars(digits.data(), end, whole);
    double result = double(whole);
    if (error != std::errc() || stop != end) {
      // strtod follows the host program's locale, and libc++ was late to from_chars for doubles.
      std::istringstream stream{std::string(digits)};
      stream.imbue(std::locale::classic());
      if (!(stream >> result) || !stream.eof()) malformed();
    }
    at_ += digits.size();
    return result;
  }

  std::string string() {
    std::string bytes;
    for (char c = next(); c != '"'; c = next()) {
      if (c == '\\')
        append_utf8(bytes, escape());
      else
        bytes += c;
    }
    return bytes;
  }

  char32_t escape() {
    const char letter = next();
    if (size_t index = std::string_view("\"\\/bfnrt").find(letter); index != std::string_view::npos)
      return U"\"\\/\b\f\n\r\t"[index];
    if (letter != 'u') malformed();
    const char32_t high = hex();
    if (high < 0xD800 || high >= 0xE000) return high;
    if (high >= 0xDC00 || next() != '\\' || next() != 'u') malformed();
    const char32_t low = hex();
    if (low < 0xDC00 || low >= 0xE000) malformed();
    return 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00);
  }

  char32_t hex() {
    const char digits[] = {next(), next(), next(), next()};
    unsigned code = 0;
    if (std::from_chars(digits, digits + 4, code, 16).ptr != digits + 4) malformed();
    return code;
  }

  std::string_view text_;
  size_t at_ = 0;
};

Json Json::parse(std::string_view text) { return Parser(text).document(); }

std::optional<Json> Json::try_parse(std::string_view text) {
  try {
    return parse(text);
  } catch (const Error&) {
    return std::nullopt;
  }
}

template <class T>
const T& Json::as(const char* expected) const {
  if (const T* value = std::get_if<T>(&value_)) return *value;
  fail("expected ", expected);
}

bool Json::boolean() const { return as<bool>("true or false"); }
double Json::number() const { return as<double>("a number"); }
const std::string& Json::string() const { return as<std::string>("a string"); }
const Json::Array& Json::array() const { return as<Array>("a list"); }
const Json::Object& Json::object() const { return as<Object>("an object"); }

size_t Json::integer(size_t low, size_t high) const {
  const double value = number();
  if (value != std::floor(value) || value < double(low) || value > double(high))
    fail("expected an integer from ", low, " to ", high, ", not ", value);
  return size_t(value);
}

const Json& Json::operator[](std::string_view key) const {
  for (const Member& member : object())
    if (member.key == key) return member.value;
  fail("'", key, "' is missing");
}

const Json* Json::find(std::string_view key) const {
  for (const Member& member : object())
    if (member.key == key && !member.value.is_null()) return &member.value;
  return nullptr;
}

bool Json::flag(std::string_view key, bool otherwise) const {
  const Json* value = find(key);
  return value ? value->boolean() : otherwise;
}

}  // namespace weightcast
