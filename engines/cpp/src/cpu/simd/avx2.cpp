#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/simd/prelude.h"

WEIGHTCAST_BEGIN_TARGET("avx2,fma,f16c")
namespace weightcast {
namespace {

using Vec = __m256;
constexpr size_t kTileRows = 6, kTileVectors = 2;

inline Vec splat(float value) { return _mm256_set1_ps(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

inline float sum(Vec value) {
  const __m128 half = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
  return (half[0] + half[2]) + (half[1] + half[3]);
}

inline __m128i load_64(const void* from) { return _mm_loadu_si64(from); }
inline __m128i load_128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i_u*>(from)); }

inline Vec load_fp16(const char* from) { return _mm256_cvtph_ps(load_128(from)); }
inline Vec load_bf16(const char* from) { return Vec(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128(from)), 16)); }
inline Vec load_fp8(const char* from) { return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), load_64(from))); }
inline Vec load_int8(const char* from) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_64(from))); }

#include "cpu/simd/loops.h"

}  // namespace

extern constexpr Kernels kAvx2Kernels = kernels_named("avx2");

}  // namespace weightcast
WEIGHTCAST_END_TARGET
#endif
