#include "base/utf8.h"

#include <bit>

#include "base/error.h"

namespace weightcast {

void append_utf8(std::string& bytes, char32_t code) {
  constexpr char32_t kLead[] = {0x00, 0xC0, 0xE0, 0xF0};
  int trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  bytes += char(kLead[trailing] | code >> 6 * trailing);
  while (trailing--) bytes += char(0x80 | (code >> 6 * trailing & 0x3F));
}

std::string to_utf8(std::u32string_view text) {
  std::string bytes;
  for (char32_t code : text) append_utf8(bytes, code);
  return bytes;
}

std::u32string from_utf8(std::string_view bytes) {
  constexpr char32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
  std::u32string text;
  for (size_t at = 0; at < bytes.size();) {
    const size_t start = at;
    const auto lead = static_cast<unsigned char>(bytes[at++]);
    const int length = std::countl_one(lead);
    bool valid = length != 1 && length <= 4 && start + length <= bytes.size();
    char32_t code = lead & 0x7F >> length;
    for (; valid && at < start + length; ++at) {
      valid = (bytes[at] & 0xC0) == 0x80;
      code = code << 6 | (bytes[at] & 0x3F);
    }
    if (!valid || code < kSmallest[length] || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000))
      fail("the text is not UTF-8 at byte ", start);
    text += code;
  }
  return text;
}

}  // namespace weightcast
