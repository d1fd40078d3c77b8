#ifdef __aarch64__
#include <arm_neon.h>

#include "cpu/simd/prelude.h"

namespace weightcast {
namespace {

using Vec = float32x4_t;
constexpr size_t kTileRows = 5, kTileVectors = 4;

inline Vec splat(float value) { return vdupq_n_f32(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline float sum(Vec value) { return vaddvq_f32(value); }

inline uint8x8_t load_64(const char* from) { return vld1_u8(reinterpret_cast<const uint8_t*>(from)); }

inline uint8x8_t load_32(const char* from) {
  uint32_t bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return vcreate_u8(bytes);
}

inline Vec load_fp16(const char* from) { return vcvt_f32_f16(vreinterpret_f16_u8(load_64(from))); }
inline Vec load_bf16(const char* from) { return Vec(vshll_n_u16(vreinterpret_u16_u8(load_64(from)), 16)); }
inline Vec load_fp8(const char* from) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vzip1_u8(vdup_n_u8(0), load_32(from))));
}

inline Vec load_int8(const char* from) {
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_32(from))))));
}

#include "cpu/simd/loops.h"

}  // namespace

extern constexpr Kernels kNeonKernels = kernels_named("neon");

}  // namespace weightcast
#endif
