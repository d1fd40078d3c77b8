#pragma once

#include <initializer_list>
#include <optional>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "model/container.h"

namespace weightcast {

// Small enough that no product of two sizes overflows.
inline constexpr size_t kMaxSize = size_t(1) << 30;

using Names = std::initializer_list<std::string_view>;

// The position of `name` among `known`, which callers list in the order of an enum.
size_t choose(const char* what, std::string_view name, Names known);
double positive(const Json& value);

// Applies `read` to a metadata value, which is JSON text. Errors name the key.
template <class Read>
auto read_metadata(const Container& file, const char* key, Read read) {
  const std::string& text = file.metadata(key);
  return about(key, [&] { return read(Json::parse(text)); });
}

// The checked values of one JSON object. Errors name the key.
class Fields {
 public:
  // Returns what `read` makes of an object's fields, and refuses a key that it did not ask for.
  template <class Read>
  static auto of(const Json& json, Read read) {
    Fields fields(json);
    auto result = read(fields);
    fields.refuse_unasked();
    return result;
  }

  bool has(const char* key) { return !ask(key).is_null(); }
  bool flag(const char* key);
  size_t size(const char* key, size_t least = 1);
  double real(const char* key);    // above 0
  double number(const char* key);  // of any sign
  std::vector<double> reals(const char* key);
  size_t size_or_zero(const char* key) { return has(key) ? size(key) : 0; }
  float real_or_zero(const char* key) { return has(key) ? float(real(key)) : 0; }
  size_t choice(const char* key, Names known) { return choose(key, ask(key).string(), known); }

  template <class Read>
  auto part(const char* key, Read read) {
    const Json& value = ask(key);
    return about(key, [&] { return of(value, read); });
  }

  template <class Read>
  auto optional_part(const char* key, Read read) {
    return has(key) ? std::optional(part(key, read)) : std::nullopt;
  }

  template <class Read>
  auto parts(const char* key, Read read) {
    std::vector<decltype(read(*this))> result;
    for (const Json& item : ask(key).array()) result.push_back(about(key, [&] { return of(item, read); }));
    return result;
  }

 private:
  explicit Fields(const Json& json) : json_(json) {}
  const Json& ask(const char* key);
  void refuse_unasked() const;

  const Json& json_;
  std::set<std::string_view> asked_;
};

}  // namespace weightcast
