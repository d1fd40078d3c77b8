#pragma once

#include <cstddef>

namespace weightcast {

enum class Format { kFp32, kFp16, kBf16, kFp8, kInt8, kInt4 };

// The weights that share one int8 scale. The kernels step through every row-major format in groups of this size.
inline constexpr size_t kGroup = 64;

// int4 is stored in blocks of this many rows and columns: the codes, then each row's 16-bit grid. The blocks of the
// same rows make a tile.
inline constexpr size_t kBlockRows = 16, kBlockColumns = 32;
inline constexpr size_t kBlockCodeBytes = kBlockRows * kBlockColumns / 2,
                        kBlockBytes = kBlockCodeBytes + 2 * kBlockRows;

constexpr size_t ceil_div(size_t value, size_t divisor) { return (value + divisor - 1) / divisor; }
constexpr size_t round_up(size_t value, size_t multiple) { return ceil_div(value, multiple) * multiple; }
constexpr size_t groups_in(size_t columns) { return ceil_div(columns, kGroup); }
constexpr size_t tile_bytes(size_t columns) { return ceil_div(columns, kBlockColumns) * kBlockBytes; }

// Not for int4.
constexpr size_t weight_bytes(Format format) {
  return format == Format::kFp32 ? 4 : format == Format::kFp16 || format == Format::kBf16 ? 2 : 1;
}

// A view of weights in the mapped file. Upstream's files promise no alignment, so none is assumed.
struct Matrix {
  Format format = Format::kFp32;
  size_t rows = 0, columns = 0;
  const char* data = nullptr;
  const char* scales = nullptr;  // int8 only: [rows, groups] floats

  explicit operator bool() const { return data; }
  size_t row_bytes() const {
    return format == Format::kInt4 ? tile_bytes(columns) / kBlockRows : columns * weight_bytes(format);
  }
  size_t scale_row_bytes() const { return scales ? groups_in(columns) * sizeof(float) : 0; }

  // In int4, `first` must begin a tile.
  Matrix slice(size_t first, size_t count) const {
    return {format, count, columns, data + first * row_bytes(), scales + first * scale_row_bytes()};
  }
};

}  // namespace weightcast
