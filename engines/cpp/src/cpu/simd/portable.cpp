// No intrinsics: the compiler lowers its generic vectors to whatever the target has, down to scalars.
#include "cpu/simd/prelude.h"

namespace weightcast {
namespace {

typedef float Vec __attribute__((vector_size(16)));
typedef uint32_t Words __attribute__((vector_size(16)));
constexpr size_t kTileTokens = 4, kTileVectors = 2, kProductSums = 8, kStripsAtOnce = 1;

inline Vec splat(float value) { return Vec{value, value, value, value}; }
inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
inline float sum(Vec value) { return (value[0] + value[2]) + (value[1] + value[3]); }
inline float highest(Vec value) { return std::max({value[0], value[1], value[2], value[3]}); }

template <class Element>
inline Words load_words(const char* from) {
  Element elements[4];
  std::memcpy(elements, from, sizeof elements);
  return Words{elements[0], elements[1], elements[2], elements[3]};
}

inline Vec from_half(Words half) {
  const Words sign = (half & 0x8000) << 16, magnitude = half & 0x7FFF;
  const Words normal = (magnitude << 13) + ((127 - 15) << 23), not_finite = magnitude << 13 | 0x7F800000;
  const Words subnormal = Words(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
  return Vec(sign | (magnitude < 0x400 ? subnormal : magnitude < 0x7C00 ? normal : not_finite));
}

inline Vec load_fp16(const char* from) { return from_half(load_words<uint16_t>(from)); }
inline Vec load_bf16(const char* from) { return Vec(load_words<uint16_t>(from) << 16); }
inline Vec load_fp8(const char* from) { return from_half(load_words<uint8_t>(from) << 8); }
inline Vec load_int8(const char* from) { return __builtin_convertvector(load_words<uint8_t>(from) ^ 0x80, Vec) - 128; }

#include "cpu/simd/loops.h"
#include "cpu/simd/panel_loops.h"

// Each half of a lane adds up 16 products of at most 15 * 127, which fits 16 bits.
inline IntVec dot_codes(const WordVec* codes, const int8_t* x) {
  typedef int16_t Halves __attribute__((vector_size(16)));
  typedef uint16_t UnsignedHalves __attribute__((vector_size(16)));
  Halves pairs = {};
  for (size_t i = 0; i < 8; ++i) {
    const Halves weights = Halves(codes[i]), inputs = Halves(IntVec{} + four_bytes(x + 4 * i));
    pairs += (weights & 15) * (Halves(UnsignedHalves(inputs) << 8) >> 8) + (weights >> 8) * (inputs >> 8);
  }
  return (IntVec(WordVec(pairs) << 16) >> 16) + (IntVec(pairs) >> 16);
}

#include "cpu/simd/int4_loops.h"

}  // namespace

extern constexpr Kernels kPortableKernels = kernels_named("portable", multiply_int4<>);

}  // namespace weightcast
