#ifdef __x86_64__
// GCC 12 takes the deliberately undefined vectors in its own AVX-512 header for mistakes.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/simd/prelude.h"

WEIGHTCAST_BEGIN_TARGET("avx512f,avx512bw,avx2,fma,f16c")
namespace weightcast {
namespace {

using Vec = __m512;
constexpr size_t kTileTokens = 8, kTileVectors = 2, kProductSums = 16, kStripsAtOnce = 2;

inline Vec splat(float value) { return _mm512_set1_ps(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline float sum(Vec value) { return _mm512_reduce_add_ps(value); }
inline float highest(Vec value) { return _mm512_reduce_max_ps(value); }

inline __m128i load_128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i_u*>(from)); }
inline __m256i load_256(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i_u*>(from)); }

inline Vec load_fp16(const char* from) { return _mm512_cvtph_ps(load_256(from)); }
inline Vec load_bf16(const char* from) { return Vec(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_256(from)), 16)); }
inline Vec load_int8(const char* from) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_128(from))); }

// e5m2 is the high byte of fp16. A broadcast load is free, which leaves one shuffle to put the bytes there.
inline Vec load_fp8(const char* from) {
  const __m256i to_high_bytes = _mm256_setr_epi8(-1, 0, -1, 1, -1, 2, -1, 3, -1, 4, -1, 5, -1, 6, -1, 7,  //
                                                 -1, 8, -1, 9, -1, 10, -1, 11, -1, 12, -1, 13, -1, 14, -1, 15);
  return _mm512_cvtph_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(from)), to_high_bytes));
}

#include "cpu/simd/loops.h"
#include "cpu/simd/panel_loops.h"
#include "cpu/simd/winograd_loops.h"

namespace plain {

// Each half of a lane adds up 16 products of at most 15 * 127, which fits 16 bits.
inline IntVec dot_codes(const WordVec* codes, const int8_t* x) {
  __m512i pairs = _mm512_setzero_si512();
#pragma GCC unroll 8
  for (size_t i = 0; i < 8; ++i) {
    pairs = _mm512_add_epi16(pairs, _mm512_maddubs_epi16(__m512i(codes[i]), _mm512_set1_epi32(four_bytes(x + 4 * i))));
  }
  return IntVec(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}

#include "cpu/simd/int4_loops.h"

}  // namespace plain

}  // namespace

extern constexpr Kernels kAvx512Kernels = kernels_named("avx512", plain::multiply_int4<>);

}  // namespace weightcast
WEIGHTCAST_END_TARGET

WEIGHTCAST_BEGIN_TARGET("avx512vnni,avx512f,avx512bw,avx2,fma,f16c")
namespace weightcast {
namespace {
namespace vnni {

inline IntVec dot_codes(const WordVec* codes, const int8_t* x) {
  __m512i totals = _mm512_setzero_si512();
#pragma GCC unroll 8
  for (size_t i = 0; i < 8; ++i)
    totals = _mm512_dpbusd_epi32(totals, __m512i(codes[i]), _mm512_set1_epi32(four_bytes(x + 4 * i)));
  return IntVec(totals);
}

#include "cpu/simd/int4_loops.h"

}  // namespace vnni
}  // namespace

extern constexpr Kernels kAvx512VnniKernels = kernels_named("avx512-vnni", vnni::multiply_int4<>);
extern constexpr Kernels kAvx512Zen5Kernels = kernels_named<Winograd, 1>("avx512-zen5", vnni::multiply_int4<1, true>);

}  // namespace weightcast
WEIGHTCAST_END_TARGET
#endif
