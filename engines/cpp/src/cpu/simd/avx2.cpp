#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/simd/prelude.h"

WEIGHTCAST_BEGIN_TARGET("avx2,fma,f16c")
namespace weightcast {
namespace {

using Vec = __m256;
constexpr size_t kTileTokens = 6, kTileVectors = 2, kProductSums = 8, kStripsAtOnce = 1;

inline Vec splat(float value) { return _mm256_set1_ps(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

inline float sum(Vec value) {
  const __m128 half = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
  return (half[0] + half[2]) + (half[1] + half[3]);
}

inline float highest(Vec value) {
  const __m128 half = _mm_max_ps(_mm256_castps256_ps128(value), _mm256_extractf128_ps(value, 1));
  return std::max(std::max(half[0], half[2]), std::max(half[1], half[3]));
}

inline __m128i load_64(const void* from) { return _mm_loadu_si64(from); }
inline __m128i load_128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i_u*>(from)); }

inline Vec load_fp16(const char* from) { return _mm256_cvtph_ps(load_128(from)); }
inline Vec load_bf16(const char* from) { return Vec(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128(from)), 16)); }
inline Vec load_fp8(const char* from) { return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), load_64(from))); }
inline Vec load_int8(const char* from) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_64(from))); }

#include "cpu/simd/loops.h"
#include "cpu/simd/panel_loops.h"

// Each half of a lane adds up 16 products of at most 15 * 127, which fits 16 bits.
inline IntVec dot_codes(const WordVec* codes, const int8_t* x) {
  __m256i pairs = _mm256_setzero_si256();
#pragma GCC unroll 8
  for (size_t i = 0; i < 8; ++i) {
    pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(__m256i(codes[i]), _mm256_set1_epi32(four_bytes(x + 4 * i))));
  }
  return IntVec(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

#include "cpu/simd/int4_loops.h"

}  // namespace

extern constexpr Kernels kAvx2Kernels = kernels_named("avx2", multiply_int4<>);

}  // namespace weightcast
WEIGHTCAST_END_TARGET
#endif
