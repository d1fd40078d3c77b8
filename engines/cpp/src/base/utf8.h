#pragma once

#include <string>
#include <string_view>

namespace weightcast {

void append_utf8(std::string& bytes, char32_t code);
std::string to_utf8(std::u32string_view text);

// Refuses bytes that are not UTF-8.
std::u32string from_utf8(std::string_view bytes);

}  // namespace weightcast
