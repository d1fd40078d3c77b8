#pragma once

#include <cstddef>

namespace weightcast {

enum class Format { kFp32, kFp16, kBf16, kFp8, kInt8 };

// The weights that share one int8 scale. The kernels step through every format in groups of this size.
inline constexpr size_t kGroup = 64;

constexpr size_t groups_in(size_t columns) { return (columns + kGroup - 1) / kGroup; }

constexpr size_t weight_bytes(Format format) {
  return format == Format::kFp32 ? 4 : format == Format::kFp16 || format == Format::kBf16 ? 2 : 1;
}

// A row-major view of weights in the mapped file. Upstream's files promise no alignment, so none is assumed.
struct Matrix {
  Format format = Format::kFp32;
  size_t rows = 0, columns = 0;
  const char* data = nullptr;
  const char* scales = nullptr;  // int8 only: [rows, groups] floats

  explicit operator bool() const { return data; }
  size_t row_bytes() const { return columns * weight_bytes(format); }
  size_t scale_row_bytes() const { return scales ? groups_in(columns) * sizeof(float) : 0; }

  Matrix slice(size_t first, size_t count) const {
    return {format, count, columns, data + first * row_bytes(), scales + first * scale_row_bytes()};
  }
};

}  // namespace weightcast
