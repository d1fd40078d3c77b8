#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace weightcast {

// A parsed JSON value. Asking for a type or a key that it does not have is an Error.
class Json {
 public:
  struct Member;
  using Array = std::vector<Json>;
  using Object = std::vector<Member>;

  static Json parse(std::string_view text);
  static std::optional<Json> try_parse(std::string_view text);

  bool is_null() const { return std::holds_alternative<std::monostate>(value_); }
  bool is_number() const { return std::holds_alternative<double>(value_); }
  bool is_array() const { return std::holds_alternative<Array>(value_); }

  bool boolean() const;
  double number() const;
  size_t integer(size_t low, size_t high) const;
  const std::string& string() const;
  const Array& array() const;
  const Object& object() const;

  const Json& operator[](std::string_view key) const;
  // Null where the key is absent or its value is null.
  const Json* find(std::string_view key) const;
  bool flag(std::string_view key, bool otherwise = false) const;

 private:
  class Parser;
  template <class T>
  const T& as(const char* expected) const;

  std::variant<std::monostate, bool, double, std::string, Array, Object> value_;
};

struct Json::Member {
  std::string key;
  Json value;
};

}  // namespace weightcast
