#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// Character classes and normal forms, as the `tokenizers` library has them.
namespace weightcast::unicode {

// A set of general categories, one bit each.
using Categories = uint32_t;

// For a name such as "L" or "Lu". Empty if there is no such category.
Categories categories_named(std::string_view name);
Categories category(char32_t code);

bool is_space(char32_t code);
bool is_numeric(char32_t code);
bool is_punctuation(char32_t code);
bool is_control(char32_t code);
bool is_accent(char32_t code);

std::u32string nfd(std::u32string_view text);
std::u32string nfc(std::u32string_view text);
std::u32string lowercase(std::u32string_view text);

}  // namespace weightcast::unicode
