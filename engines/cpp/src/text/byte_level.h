#pragma once

#include <string>
#include <string_view>

namespace weightcast {

// GPT-2's alphabet, which spells each byte as one visible character: itself if it is one, else the next from U+0100.
inline const std::u32string& byte_alphabet() {
  static const std::u32string alphabet = [] {
    std::u32string letters;
    for (char32_t byte = 0, spare = 0x100; byte < 0x100; ++byte)
      letters += (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD) ? byte : spare++;
    return letters;
  }();
  return alphabet;
}

// How sentencepiece's byte fallback spells a byte: <0x0A>.
inline std::string byte_token(unsigned char byte) {
  constexpr char kDigits[] = "0123456789ABCDEF";
  return {'<', '0', 'x', kDigits[byte >> 4], kDigits[byte & 15], '>'};
}

}  // namespace weightcast
