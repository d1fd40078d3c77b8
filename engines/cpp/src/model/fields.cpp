#include "model/fields.h"

#include <cfloat>
#include <cmath>

namespace weightcast {

size_t choose(const char* what, std::string_view name, Names known) {
  for (size_t index = 0; index < known.size(); ++index)
    if (known.begin()[index] == name) return index;
  fail("unknown ", what, " '", name, "'; a newer weightcast may run this file");
}

double positive(const Json& value) {
  if (value.number() < FLT_MIN || value.number() > FLT_MAX) fail("expected a positive number, not ", value.number());
  return value.number();
}

const Json& Fields::ask(const char* key) {
  asked_.insert(key);
  return json_[key];
}

void Fields::refuse_unasked() const {
  for (const Json::Member& member : json_.object())
    if (!asked_.contains(member.key)) fail("unknown key '", member.key, "'; a newer weightcast may run this file");
}

bool Fields::flag(const char* key) {
  return about(key, [&value = ask(key)] { return value.boolean(); });
}

size_t Fields::size(const char* key, size_t least) {
  return about(key, [&value = ask(key), least] { return value.integer(least, kMaxSize); });
}

double Fields::real(const char* key) {
  return about(key, [&value = ask(key)] { return positive(value); });
}

double Fields::number(const char* key) {
  return about(key, [&value = ask(key)] {
    if (std::abs(value.number()) > FLT_MAX) fail(value.number(), " is too large");
    return value.number();
  });
}

std::vector<double> Fields::reals(const char* key) {
  std::vector<double> result;
  for (const Json& item : ask(key).array()) result.push_back(about(key, [&] { return positive(item); }));
  return result;
}

}  // namespace weightcast
