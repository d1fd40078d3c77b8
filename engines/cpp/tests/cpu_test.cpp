#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "check.h"
#include "cpu/matmul.h"

namespace weightcast::testing {

double half_value(unsigned bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                      : exponent     ? std::ldexp(1024 + fraction, exponent - 25)
                                     : std::ldexp(fraction, -24);
  return bits & 0x8000 ? -size : size;
}

// The weight as the specification defines it, without the kernels.
double weight_at(const Matrix& matrix, size_t row, size_t column) {
  uint32_t bits = 0;
  std::memcpy(&bits, matrix.data + row * matrix.row_bytes() + column * weight_bytes(matrix.format),
              weight_bytes(matrix.format));
  if (matrix.format == Format::kFp32) return std::bit_cast<float>(bits);
  if (matrix.format == Format::kBf16) return std::bit_cast<float>(bits << 16);
  if (matrix.format != Format::kInt8) return half_value(matrix.format == Format::kFp8 ? bits << 8 : bits);
  float scale;
  std::memcpy(&scale, matrix.scales + row * matrix.scale_row_bytes() + column / 64 * sizeof scale, sizeof scale);
  return int8_t(bits) * scale;
}

// Random weights of about unit size, at an odd address and with no byte to spare after them.
struct RandomMatrix {
  RandomMatrix(Format format, size_t rows, size_t columns)
      : bytes(1 + rows * columns * weight_bytes(format)), scales(noise(rows * groups_in(columns), 0.01f)) {
    std::mt19937 random(2);
    for (size_t i = 1; i < bytes.size(); ++i) {
      bytes[i] = char(random());
      if (format != Format::kInt8 && i % weight_bytes(format) == 0) bytes[i] = char((bytes[i] & 0x83) | 0x3C);
    }
    const char* scale_bytes = format == Format::kInt8 ? reinterpret_cast<const char*>(scales.data()) : nullptr;
    matrix = {format, rows, columns, bytes.data() + 1, scale_bytes};
  }

  std::vector<char> bytes;
  std::vector<float> scales;
  Matrix matrix;
};

TEST(every_bit_pattern_widens_exactly) {
  std::vector<uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  std::vector<float> out(patterns.size());
  for (const Kernels* kernels : supported_kernels()) {
    for (Format format : {Format::kFp16, Format::kBf16, Format::kFp8}) {
      const Matrix row{format, 1, patterns.size(), reinterpret_cast<const char*>(patterns.data())};
      kernels->widen(row, 0, 0, row.columns, out.data());
      for (size_t i = 0; i < out.size(); ++i)
        CHECK(std::isnan(weight_at(row, 0, i)) ? std::isnan(out[i]) : out[i] == weight_at(row, 0, i));
    }
  }
}

TEST(matmul_is_right_for_ragged_shapes_in_every_format) {
  ThreadPool pool(3);
  const size_t shapes[][3] = {{1, 1, 1},   {1, 53, 130}, {3, 101, 64},  {7, 13, 515},
                              {70, 5, 19}, {6, 1501, 3}, {27, 150, 192}};
  for (Format format : {Format::kFp32, Format::kFp16, Format::kBf16, Format::kFp8, Format::kInt8}) {
    for (const auto& [tokens, rows, columns] : shapes) {
      const RandomMatrix weights(format, rows, columns);
      const Linear layer{weights.matrix, noise(rows)};
      const std::vector<float> x = noise(tokens * columns);
      std::vector<double> expected(tokens * rows);
      for (size_t i = 0; i < expected.size(); ++i) {
        expected[i] = layer.bias[i % rows];
        for (size_t k = 0; k < columns; ++k)
          expected[i] += weight_at(layer.weight, i % rows, k) * x[i / rows * columns + k];
      }
      for (const Kernels* kernels : supported_kernels()) {
        std::vector<float> y(expected.size(), NAN);
        Matmul(*kernels, pool).run({{layer, x.data(), tokens, y.data()}});
        for (size_t i = 0; i < y.size(); ++i) CHECK(std::abs(y[i] - expected[i]) < 1e-4);
      }
    }
  }
}

// Rows and tokens range from 2^-30 to 2^30, and the first of each is zero. The last tokens are not finite.
TEST(a_batch_is_as_precise_at_any_size_and_keeps_what_is_not_finite) {
  constexpr size_t kCount = 16, kColumns = 128, kFinite = kCount - 2;
  const auto size_of = [](size_t row) { return row ? std::ldexp(1.f, 4 * int(row) - 32) : 0; };
  std::vector<float> floats = noise(kCount * kColumns), x = noise(kCount * kColumns);
  RandomMatrix codes(Format::kInt8, kCount, kColumns);
  for (size_t i = 0; i < x.size(); ++i) floats[i] *= size_of(i / kColumns), x[i] *= size_of(i / kColumns);
  for (size_t i = 0; i < codes.scales.size(); ++i) codes.scales[i] = size_of(i * kGroup / kColumns) / 128;
  x[kFinite * kColumns + 5] = NAN;
  x.back() = INFINITY;
  ThreadPool pool(1);
  const Matrix exact{Format::kFp32, kCount, kColumns, reinterpret_cast<const char*>(floats.data())};
  for (const Matrix& matrix : {exact, codes.matrix}) {
    for (const Kernels* kernels : supported_kernels()) {
      std::vector<float> y(kCount * kCount);
      Matmul(*kernels, pool).run({{Linear{matrix, {}}, x.data(), kCount, y.data()}});
      for (size_t i = 0; i < y.size(); ++i) {
        const size_t token = i / kCount, row = i % kCount;
        double expected = 0;
        for (size_t k = 0; k < kColumns; ++k) expected += weight_at(matrix, row, k) * x[token * kColumns + k];
        if (token < kFinite) CHECK(std::abs(y[i] - expected) <= 1e-5 * size_of(token) * size_of(row));
        if (token >= kFinite) CHECK(!std::isfinite(y[i]));
      }
    }
  }
}

double int4_weight_at(const Matrix& matrix, size_t row, size_t column) {
  const auto* block =
      reinterpret_cast<const uint8_t*>(matrix.data) + row / 16 * tile_bytes(matrix.columns) + column / 32 * 288;
  const size_t r = row % 16, c = column % 32;
  const int code = block[c / 8 * 64 + 4 * r + c % 4] >> (c / 4 % 2 * 4) & 15;
  const int grid = block[256 + 2 * r] + 256 * block[257 + 2 * r];
  return std::ldexp(1 + (grid >> 6 & 31) / 32.0, (grid >> 11) - 26) * (code - (grid & 63) / 4.0);
}

// The inputs are whole numbers with a peak of 127 in each group, so rounding them to int8 loses nothing. The first
// tile and token have the largest codes and inputs, which would show a sum that overflows.
TEST(int4_products_are_right_for_ragged_shapes) {
  ThreadPool pool(3);
  std::mt19937 random(4);
  const size_t shapes[][3] = {{1, 1, 1}, {1, 149, 130}, {3, 101, 64}, {9, 16, 33}};
  for (const auto& [tokens, rows, columns] : shapes) {
    std::vector<char> bytes(1 + ceil_div(rows, 16) * tile_bytes(columns));
    for (size_t i = 1; i < bytes.size(); ++i) bytes[i] = char(i <= 256 ? 255 : random());
    const Linear layer{{Format::kInt4, rows, columns, bytes.data() + 1}, noise(rows)};
    std::vector<float> x(tokens * columns);
    for (size_t i = 0; i < x.size(); ++i) x[i] = i < 32 || i % columns % 32 == 0 ? -127.f : float(random() % 255) - 127;
    for (const Kernels* kernels : supported_kernels()) {
      std::vector<float> y(tokens * rows, NAN);
      Matmul(*kernels, pool).run({{layer, x.data(), tokens, y.data()}});
      for (size_t i = 0; i < y.size(); ++i) {
        double expected = layer.bias[i % rows], size = 1;
        for (size_t k = 0; k < columns; ++k) {
          const double term = int4_weight_at(layer.weight, i % rows, k) * x[i / rows * columns + k];
          expected += term, size += std::abs(term);
        }
        CHECK(std::abs(y[i] - expected) < 1e-6 * size);
      }
    }
  }
}

TEST(softmax_and_swish_match_the_standard_library) {
  for (const Kernels* kernels : supported_kernels()) {
    for (size_t count : {1, 4, 16, 37, 200}) {
      for (float scale : {1.f, 20.f, 1000.f}) {
        const std::vector<float> x = noise(count, scale);
        std::vector<float> soft = x, swished = x;
        kernels->softmax(soft.data(), count);
        kernels->swish(swished.data(), count, 1.5f, 0.07f);
        const double peak = *std::max_element(x.begin(), x.end());
        double total = 0;
        for (double value : x) total += std::exp(value - peak);
        for (size_t i = 0; i < count; ++i) {
          const double v = x[i];
          CHECK(std::abs(soft[i] - std::exp(v - peak) / total) < 1e-6);
          CHECK(std::abs(swished[i] - v / (1 + std::exp(-1.5 * v - 0.07 * v * v * v))) <= 1e-6 * std::abs(v));
        }
      }
    }
  }
}

TEST(a_pool_runs_each_task_once_even_after_sleeping) {
  ThreadPool pool(4);
  for (size_t job = 0; job < 300; ++job) {
    if (job % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    std::vector<int> calls(job % 17);
    pool.run(calls.size(), [&](size_t index, size_t thread) { calls[index] += thread < pool.size(); });
    CHECK(size_t(std::count(calls.begin(), calls.end(), 1)) == calls.size());
  }
}

}  // namespace weightcast::testing
