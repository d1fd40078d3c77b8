#ifdef __aarch64__
#include <arm_neon.h>

#include "cpu/simd/prelude.h"

namespace weightcast {
namespace {

using Vec = float32x4_t;
constexpr size_t kTileTokens = 5, kTileVectors = 4, kProductSums = 16, kStripsAtOnce = 2;

inline Vec splat(float value) { return vdupq_n_f32(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline float sum(Vec value) { return vaddvq_f32(value); }
inline float highest(Vec value) { return vmaxvq_f32(value); }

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
#include "cpu/simd/panel_loops.h"

namespace plain {

inline IntVec dot_codes(const WordVec* codes, const int8_t* x) {
  int16x8_t low = vdupq_n_s16(0), high = low;
#pragma GCC unroll 8
  for (size_t i = 0; i < 8; ++i) {
    const int8x16_t inputs = int8x16_t(vdupq_n_s32(four_bytes(x + 4 * i)));
    low = vmlal_s8(low, vget_low_s8(int8x16_t(codes[i])), vget_low_s8(inputs));
    high = vmlal_high_s8(high, int8x16_t(codes[i]), inputs);
  }
  return IntVec(vpaddlq_s16(vpaddq_s16(low, high)));
}

#include "cpu/simd/int4_loops.h"

}  // namespace plain

}  // namespace

extern constexpr Kernels kNeonKernels = kernels_named("neon", plain::multiply_int4<>);

}  // namespace weightcast

#ifdef __clang__
WEIGHTCAST_BEGIN_TARGET("dotprod")
#else
WEIGHTCAST_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace weightcast {
namespace {
namespace dot {

inline IntVec dot_codes(const WordVec* codes, const int8_t* x) {
  int32x4_t totals = vdupq_n_s32(0);
#pragma GCC unroll 2
  for (size_t half = 0; half < 2; ++half) {
    const int8x16_t inputs = vld1q_s8(x + 16 * half);
    totals = vdotq_laneq_s32(totals, int8x16_t(codes[4 * half]), inputs, 0);
    totals = vdotq_laneq_s32(totals, int8x16_t(codes[4 * half + 1]), inputs, 1);
    totals = vdotq_laneq_s32(totals, int8x16_t(codes[4 * half + 2]), inputs, 2);
    totals = vdotq_laneq_s32(totals, int8x16_t(codes[4 * half + 3]), inputs, 3);
  }
  return IntVec(totals);
}

#include "cpu/simd/int4_loops.h"

}  // namespace dot
}  // namespace

extern constexpr Kernels kNeonDotKernels = kernels_named("neon-dot", dot::multiply_int4<>);

}  // namespace weightcast
WEIGHTCAST_END_TARGET
#endif
