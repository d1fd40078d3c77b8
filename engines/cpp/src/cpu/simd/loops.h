// The kernels, written once. Each instruction set includes this file in an unnamed namespace, after defining:
//   Vec                        a vector of floats, with the compiler's own operators
//   kTileTokens, kTileVectors  the block of sums that fits its registers
//   kProductSums               how many vectors of sums add_product may keep
//   splat, fma                 a broadcast, and a * b + c
//   sum, highest               of the lanes
//   load_fp16, load_bf16, load_fp8, load_int8   one vector of weights, widened
#pragma once

constexpr size_t kLanes = sizeof(Vec) / sizeof(float);
constexpr size_t kCacheLine = 64;
typedef int32_t IntVec __attribute__((vector_size(sizeof(Vec))));
typedef uint32_t WordVec __attribute__((vector_size(sizeof(Vec))));

inline Vec load(const void* from) {
  Vec value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline void store(void* to, Vec value) { std::memcpy(to, &value, sizeof value); }

// Fewer floats than a vector holds; the other lanes get `fill`.
inline Vec load_some(const float* from, size_t count, float fill) {
  Vec value = splat(fill);
  std::memcpy(&value, from, count * sizeof(float));
  return value;
}

inline void store_some(float* to, size_t count, Vec value) { std::memcpy(to, &value, count * sizeof(float)); }

// For short rows, where a call to memcpy would cost more than the copy.
inline void copy(const float* from, size_t count, float* to) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  if (i < count) std::copy(from + i, from + count, to + i);
}

inline int32_t four_bytes(const void* from) {
  int32_t bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return bytes;
}

inline Vec larger(Vec a, Vec b) { return a > b ? a : b; }
inline Vec smaller(Vec a, Vec b) { return a < b ? a : b; }

// The address is an integer because it may lie past the end of the file.
template <int CacheLevel>
inline void prefetch(const char* base, size_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0, 4 - CacheLevel);
}

// Most cores only reach their memory bandwidth on several distant streams at once. Zen 5 is faster on one.
constexpr size_t kStreams = 4;
constexpr size_t bytes_ahead(size_t streams) { return streams == 1 ? 8192 : 1024; }

template <Format F>
inline Vec load_weights(const char* row, size_t column) {
  const char* from = row + column * weight_bytes(F);
  if constexpr (F == Format::kFp32) return load(from);
  if constexpr (F == Format::kFp16) return load_fp16(from);
  if constexpr (F == Format::kBf16) return load_bf16(from);
  if constexpr (F == Format::kFp8) return load_fp8(from);
  if constexpr (F == Format::kInt8) return load_int8(from);
}

template <Format F>
inline float group_scale(const Matrix& weights, size_t row, size_t column) {
  float scale = 1;
  if constexpr (F == Format::kInt8)
    std::memcpy(&scale, weights.scales + (row * groups_in(weights.columns) + column / kGroup) * sizeof scale,
                sizeof scale);
  return scale;
}

template <Format F>
inline Vec group_dot(const char* group, const float* x) {
  Vec total = load_weights<F>(group, 0) * load(x);
#pragma GCC unroll 16
  for (size_t i = kLanes; i < kGroup; i += kLanes) total = fma(load_weights<F>(group, i), load(x + i), total);
  return total;
}

// The short last group of a row, padded with zeros.
template <Format F>
Vec ragged_dot(const char* group, const float* x, size_t count) {
  char padded_group[kGroup * weight_bytes(F)] = {};
  float padded_x[kGroup] = {};
  std::memcpy(padded_group, group, count * weight_bytes(F));
  std::memcpy(padded_x, x, count * sizeof(float));
  return group_dot<F>(padded_group, padded_x);
}

// The rows first, first + step, ...
template <Format F, size_t Streams>
inline void dot_rows(const Matrix& weights, size_t first, size_t step, const float* x, float* y) {
  constexpr size_t kBytes = weight_bytes(F), kAhead = bytes_ahead(Streams);
  const size_t columns = weights.columns, whole = columns / kGroup * kGroup;
  Vec totals[Streams] = {};
  for (size_t column = 0; column < whole; column += kGroup) {
#pragma GCC unroll 8
    for (size_t s = 0; s < Streams; ++s) {
      const size_t row = first + s * step;
      const char* group = weights.data + (row * columns + column) * kBytes;
      for (size_t line = 0; line < kGroup * kBytes; line += kCacheLine) prefetch<1>(group, kAhead + line);
      totals[s] = fma(group_dot<F>(group, x + column), splat(group_scale<F>(weights, row, column)), totals[s]);
    }
  }
#pragma GCC unroll 8
  for (size_t s = 0; s < Streams; ++s) {
    const size_t row = first + s * step;
    if (whole < columns)
      totals[s] += ragged_dot<F>(weights.data + (row * columns + whole) * kBytes, x + whole, columns - whole) *
                   group_scale<F>(weights, row, whole);
    y[row] = sum(totals[s]);
  }
}

template <Format F, size_t Streams>
void matvec_as(const Matrix& weights, const float* x, float* y) {
  const size_t step = weights.rows / Streams;
  for (size_t row = 0; row < step; ++row) dot_rows<F, Streams>(weights, row, step, x, y);
  for (size_t row = step * Streams; row < weights.rows; ++row) dot_rows<F, 1>(weights, row, 0, x, y);
}

template <Format F>
void widen_as(const Matrix& weights, size_t row, size_t column, size_t count, float* out) {
  const char* from = weights.data + row * weights.row_bytes() + column * weight_bytes(F);
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes)
    store(out + i, load_weights<F>(from, i) * group_scale<F>(weights, row, column + i));
  if (i == count) return;
  char rest[sizeof(Vec)] = {};
  std::memcpy(rest, from + i * weight_bytes(F), (count - i) * weight_bytes(F));
  store_some(out + i, count - i, load_weights<F>(rest, 0) * group_scale<F>(weights, row, column + i));
}

using enum Format;

template <size_t Streams>
void matvec(const Matrix& weights, const float* x, float* y) {
  static constexpr decltype(Kernels::matvec) kByFormat[] = {matvec_as<kFp32, Streams>, matvec_as<kFp16, Streams>,
                                                            matvec_as<kBf16, Streams>, matvec_as<kFp8, Streams>,
                                                            matvec_as<kInt8, Streams>};
  kByFormat[int(weights.format)](weights, x, y);
}

void widen(const Matrix& weights, size_t row, size_t column, size_t count, float* out) {
  static constexpr decltype(&widen) kByFormat[] = {widen_as<kFp32>, widen_as<kFp16>, widen_as<kBf16>, widen_as<kFp8>,
                                                   widen_as<kInt8>};
  kByFormat[int(weights.format)](weights, row, column, count, out);
}

template <size_t Rows, size_t Vectors>
inline void add_block(const FloatProduct& product, size_t row, size_t column) {
  const Strided<const float> left = product.left, right = product.right;
  const char* ahead = row == 0 ? reinterpret_cast<const char*>(product.ahead) : nullptr;
  Vec totals[Rows * Vectors] = {};
  for (size_t k = 0; k < product.depth; ++k) {
    if (ahead)
      for (size_t line = 0; line < Vectors * sizeof(Vec); line += kCacheLine)
        prefetch<2>(ahead, (k * right.stride + column) * sizeof(float) + line);
#pragma GCC unroll 16
    for (size_t i = 0; i < Rows * Vectors; ++i)
      totals[i] = fma(splat(left[row + i / Vectors][k]), load(right[k] + column + i % Vectors * kLanes), totals[i]);
  }
#pragma GCC unroll 16
  for (size_t i = 0; i < Rows * Vectors; ++i) {
    float* out = product.out[row + i / Vectors] + column + i % Vectors * kLanes;
    store(out, load(out) + totals[i]);
  }
}

// Takes as many columns from `column` on as make whole blocks, and returns the first that is left.
template <size_t Vectors>
size_t add_columns(const FloatProduct& product, size_t column) {
  constexpr size_t kRows = std::min<size_t>(4, kProductSums / Vectors);
  for (; column + Vectors * kLanes <= product.width; column += Vectors * kLanes) {
    size_t row = 0;
    for (; row + kRows <= product.height; row += kRows) add_block<kRows, Vectors>(product, row, column);
    for (; row < product.height; ++row) add_block<1, Vectors>(product, row, column);
  }
  return column;
}

void add_product(const FloatProduct& product) {
  size_t column = add_columns<4>(product, 0);
  column = add_columns<2>(product, column);
  column = add_columns<1>(product, column);
  for (; column < product.width; ++column)
    for (size_t row = 0; row < product.height; ++row)
      for (size_t k = 0; k < product.depth; ++k)
        product.out[row][column] += product.left[row][k] * product.right[k][column];
}

template <size_t Vectors>
size_t recur_columns(const RecurrenceStep step, size_t column) {
  for (; column + Vectors * kLanes <= step.width; column += Vectors * kLanes) {
    Vec values[Vectors], totals[Vectors] = {};
    for (size_t v = 0; v < Vectors; ++v) values[v] = load(step.value + column + v * kLanes);
    for (size_t row = 0; row < step.height; ++row) {
      const Vec key = splat(step.key[row]), query = splat(step.query[row]);
#pragma GCC unroll 4
      for (size_t v = 0; v < Vectors; ++v) {
        float* cell = step.state + row * step.width + column + v * kLanes;
        const Vec state = fma(key, values[v], load(cell) * step.decay);
        store(cell, state);
        totals[v] = fma(query, state, totals[v]);
      }
    }
    for (size_t v = 0; v < Vectors; ++v) store(step.out + column + v * kLanes, totals[v]);
  }
  return column;
}

void recur(const RecurrenceStep& step) {
  for (size_t column = recur_columns<1>(step, recur_columns<4>(step, 0)); column < step.width; ++column) {
    step.out[column] = 0;
    for (size_t row = 0; row < step.height; ++row) {
      float& cell = step.state[row * step.width + column];
      cell = cell * step.decay + step.key[row] * step.value[column];
      step.out[column] += step.query[row] * cell;
    }
  }
}

// e^x = 2^n e^r, with |r| <= ln(2) / 2 and Taylor's series for e^r. The clamp keeps results and their products
// clear of subnormals, which are slow; a NaN passes through it.
inline Vec exponential(Vec x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves n + 127, the biased exponent, in the lowest bits
  x = smaller(splat(60), larger(splat(-60), x));
  const Vec rounded = fma(x, splat(kLog2E), splat(kRounder)), n = rounded - kRounder;
  const Vec r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  Vec series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = fma(series, r, splat(term));
  return series * Vec((IntVec(rounded) & 0xFF) << 23);
}

void softmax(float* x, size_t count) {
  const size_t whole = count / kLanes * kLanes;
  const Vec rest = load_some(x + whole, count - whole, -std::numeric_limits<float>::infinity());
  Vec peaks = rest;
  for (size_t i = 0; i < whole; i += kLanes) peaks = larger(peaks, load(x + i));
  const float peak = highest(peaks);
  Vec totals = exponential(rest - peak);
  store_some(x + whole, count - whole, totals);
  for (size_t i = 0; i < whole; i += kLanes) {
    store(x + i, exponential(load(x + i) - peak));
    totals += load(x + i);
  }
  const float inverse = 1 / sum(totals);
  for (size_t i = 0; i < count; ++i) x[i] *= inverse;
}

inline Vec swish_vector(Vec x, float linear, float cubic) {
  return x / (1 + exponential(x * fma(x * x, splat(-cubic), splat(-linear))));
}

void swish(float* x, size_t count, float linear, float cubic) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(x + i, swish_vector(load(x + i), linear, cubic));
  store_some(x + i, count - i, swish_vector(load_some(x + i, count - i, 0), linear, cubic));
}

// A NaN or an infinity among the inputs reaches the scale, and so the result.
inline void round_to_int8(const float* x, Int8Group& group) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
  int32_t peak = 0, total = 0;
  // As integers, sizes have the order that they have as floats, and NaN is the largest.
  for (size_t i = 0; i < kBlockColumns; ++i) peak = std::max(peak, four_bytes(x + i) & INT32_MAX);
  group.scale = std::bit_cast<float>(peak) / 127;
  const float inverse = 1 / std::max(group.scale, std::numeric_limits<float>::min());
  for (size_t i = 0; i < kBlockColumns; ++i) group.codes[i] = int8_t(std::bit_cast<int32_t>(x[i] * inverse + kRounder));
  for (int8_t code : group.codes) total += code;
  group.sum = float(total) * group.scale;
  group.folded_sum = kFoldedZero * total;
}

template <class Group, size_t Columns, void PackGroup(const float*, Group&)>
void pack(Strided<const float> x, size_t tokens, size_t count, void* groups) {
  float padded[Columns] = {};
  for (size_t token = 0; token < tokens; ++token) {
    if (count < Columns) std::copy_n(x[token], count, padded);
    PackGroup(count < Columns ? padded : x[token], static_cast<Group*>(groups)[token]);
  }
}
