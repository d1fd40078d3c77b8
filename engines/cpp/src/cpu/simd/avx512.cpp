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

WEIGHTCAST_BEGIN_TARGET("avx512f,avx2,fma,f16c")
namespace weightcast {
namespace {

using Vec = __m512;
constexpr size_t kTileRows = 12, kTileVectors = 2;

inline Vec splat(float value) { return _mm512_set1_ps(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline float sum(Vec value) { return _mm512_reduce_add_ps(value); }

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

}  // namespace

extern constexpr Kernels kAvx512Kernels = kernels_named("avx512");

}  // namespace weightcast
WEIGHTCAST_END_TARGET
#endif
