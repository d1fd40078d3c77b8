/* Every conversion goes through fp32, a tile at a time, so that the tile stays in the first-level cache.
 * The loops are free of branches: the compiler vectorises them once for each instruction set, and only fp16, which
 * processors convert in hardware, needs intrinsics. */
#include "cast.h"

#include <stdint.h>
#include <string.h>

#if defined(__GNUC__)
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static __forceinline
#endif

enum { TILE = 1024 };
const size_t wc_format_size[WC_FORMATS] = {4, 2, 2, 1, 1};

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* A mask in place of `?:`, which compilers will not vectorise around float arithmetic. */
INLINE uint32_t pick(int condition, uint32_t yes, uint32_t no) { return no ^ ((yes ^ no) & (0u - (uint32_t)condition)); }

/* A format of `width` bits with `mantissa` of them after the point. Codes from `special` up are not finite. */
INLINE uint32_t widen_small(uint32_t code, int width, int mantissa, int bias, int32_t special) {
    int32_t magnitude = (int32_t)(code & ((1u << (width - 1)) - 1));
    uint32_t shifted = (uint32_t)magnitude << (23 - mantissa);
    uint32_t subnormal = bits_of((float)magnitude * float_of((uint32_t)(128 - bias - mantissa) << 23));
    uint32_t finite = pick(magnitude < 1 << mantissa, subnormal, shifted + ((uint32_t)(127 - bias) << 23));
    return pick(magnitude >= special, shifted | 0x7f800000u, finite) | (code >> (width - 1) << 31);
}

INLINE uint32_t round_off(uint32_t bits, int dropped) {
    return (bits + (1u << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
}

INLINE uint32_t narrow_small(uint32_t bits, int width, int mantissa, int bias, int32_t special, uint32_t nan) {
    int32_t magnitude = (int32_t)(bits & 0x7fffffffu);
    /* Adding this power of two leaves exactly the bits of a subnormal result, rounded by the hardware. */
    uint32_t magic = (uint32_t)(151 - bias - mantissa) << 23;
    uint32_t subnormal = bits_of(float_of((uint32_t)magnitude) + float_of(magic)) - magic;
    int32_t normal = (int32_t)round_off((uint32_t)magnitude - ((uint32_t)(127 - bias) << 23), 23 - mantissa);
    uint32_t code = pick(magnitude < (128 - bias) << 23, subnormal, (uint32_t)(normal < special ? normal : special));
    return pick(magnitude > 0x7f800000, nan, code) | (bits >> 31 << (width - 1));
}

INLINE uint32_t narrow_bf16(uint32_t bits) {
    return pick((int32_t)(bits & 0x7fffffffu) > 0x7f800000, (bits >> 16 & 0x8000u) | 0x7fc0u, round_off(bits, 16));
}

/* memcpy stands for loads and stores, since a tensor may start at any byte of a file. */
#define MAP(ATTRIBUTES, NAME, FROM, TO, EXPRESSION)                                                                    \
    ATTRIBUTES static void NAME(const char *__restrict source, char *__restrict target, size_t count) {               \
        for (size_t i = 0; i < count; i++) {                                                                           \
            FROM x;                                                                                                    \
            memcpy(&x, source + i * sizeof x, sizeof x);                                                               \
            TO y = (TO)(EXPRESSION);                                                                                   \
            memcpy(target + i * sizeof y, &y, sizeof y);                                                               \
        }                                                                                                              \
    }

#define SCAN(ATTRIBUTES, NAME, TYPE, MAGNITUDE, SPECIAL)                                                               \
    ATTRIBUTES static int NAME(const char *values, size_t count) {                                                     \
        TYPE carries = 0; /* A magnitude of SPECIAL or more carries into the sign bit. */                              \
        for (size_t i = 0; i < count; i++) {                                                                           \
            TYPE x;                                                                                                    \
            memcpy(&x, values + i * sizeof x, sizeof x);                                                               \
            carries |= (TYPE)((x & MAGNITUDE) + (MAGNITUDE - SPECIAL + 1));                                            \
        }                                                                                                              \
        return carries > MAGNITUDE;                                                                                    \
    }

#define PATH(ATTRIBUTES, P, BF16_TO_F16)                                                                               \
    MAP(ATTRIBUTES, P##_widen_bf16, uint16_t, uint32_t, (uint32_t)x << 16)                                             \
    MAP(ATTRIBUTES, P##_widen_e5m2, uint8_t, uint32_t, widen_small(x, 8, 2, 15, 0x7c))                                 \
    MAP(ATTRIBUTES, P##_widen_e4m3, uint8_t, uint32_t, widen_small(x, 8, 3, 7, 0x7f))                                  \
    MAP(ATTRIBUTES, P##_narrow_bf16, uint32_t, uint16_t, narrow_bf16(x))                                               \
    MAP(ATTRIBUTES, P##_narrow_e5m2, uint32_t, uint8_t, narrow_small(x, 8, 2, 15, 0x7c, 0x7e))                         \
    MAP(ATTRIBUTES, P##_narrow_e4m3, uint32_t, uint8_t, narrow_small(x, 8, 3, 7, 0x7f, 0x7f))                          \
    SCAN(ATTRIBUTES, P##_scan_f32, uint32_t, 0x7fffffffu, 0x7f800000u)                                                 \
    SCAN(ATTRIBUTES, P##_scan_f16, uint16_t, 0x7fff, 0x7c00)                                                           \
    SCAN(ATTRIBUTES, P##_scan_bf16, uint16_t, 0x7fff, 0x7f80)                                                          \
    SCAN(ATTRIBUTES, P##_scan_e5m2, uint8_t, 0x7f, 0x7c)                                                               \
    SCAN(ATTRIBUTES, P##_scan_e4m3, uint8_t, 0x7f, 0x7f)                                                               \
    static const struct wc_path P = {                                                                                  \
        #P,                                                                                                            \
        {NULL, P##_widen_f16, P##_widen_bf16, P##_widen_e5m2, P##_widen_e4m3},                                         \
        {NULL, P##_narrow_f16, P##_narrow_bf16, P##_narrow_e5m2, P##_narrow_e4m3},                                     \
        {P##_scan_f32, P##_scan_f16, P##_scan_bf16, P##_scan_e5m2, P##_scan_e4m3},                                     \
        BF16_TO_F16,                                                                                                   \
    };

#define ANY_PROCESSOR
MAP(ANY_PROCESSOR, portable_widen_f16, uint16_t, uint32_t, widen_small(x, 16, 10, 15, 0x7c00))
MAP(ANY_PROCESSOR, portable_narrow_f16, uint32_t, uint16_t, narrow_small(x, 16, 10, 15, 0x7c00, 0x7e00))
PATH(ANY_PROCESSOR, portable, NULL)

#if defined(__GNUC__) && defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,f16c")))

AVX2 static void avx2_widen_f16(const char *source, char *floats, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps((float *)(floats + 4 * i), _mm256_cvtph_ps(_mm_loadu_si128((const void *)(source + 2 * i))));
    portable_widen_f16(source + 2 * i, floats + 4 * i, count - i);
}

AVX2 static void avx2_narrow_f16(const char *floats, char *target, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        __m256 wide = _mm256_loadu_ps((const float *)(floats + 4 * i));
        _mm_storeu_si128((void *)(target + 2 * i), _mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
    }
    portable_narrow_f16(floats + 4 * i, target + 2 * i, count - i);
}

/* Takes a multiple of 16 values. Interleaving with zeros widens them, though it leaves the middle quarters swapped. */
AVX2 static int avx2_bf16_to_f16(const char *source, char *target, size_t count) {
    __m256i zero = _mm256_setzero_si256(), peak = zero;
    for (size_t i = 0; i < count; i += 16) {
        __m256i values = _mm256_permute4x64_epi64(_mm256_loadu_si256((const void *)(source + 2 * i)), 0xd8);
        peak = _mm256_max_epu16(peak, _mm256_slli_epi16(values, 1));
        __m256 low = _mm256_castsi256_ps(_mm256_unpacklo_epi16(zero, values));
        __m256 high = _mm256_castsi256_ps(_mm256_unpackhi_epi16(zero, values));
        _mm_storeu_si128((void *)(target + 2 * i), _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
        _mm_storeu_si128((void *)(target + 2 * i + 16), _mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT));
    }
    __m256i excess = _mm256_subs_epu16(peak, _mm256_set1_epi16((short)(0x477f << 1))); /* 65280, the last that fits */
    return !_mm256_testz_si256(excess, excess);
}

PATH(AVX2, avx2, avx2_bf16_to_f16)

const struct wc_path *const *wc_paths(void) {
    static const struct wc_path *const paths[] = {&avx2, &portable, NULL};
    static const struct wc_path *const *usable; /* Found once, as cpuid is very slow in a virtual machine. */
    if (!usable) {
        unsigned a, b, c, d;
        int has_f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
        usable = has_f16c && __builtin_cpu_supports("avx2") ? paths : paths + 1;
    }
    return usable;
}

#elif defined(__GNUC__) && defined(__aarch64__)
#include <arm_neon.h>

static void neon_widen_f16(const char *source, char *floats, size_t count) {
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {
        float16x4_t half = vreinterpret_f16_u8(vld1_u8((const uint8_t *)source + 2 * i));
        vst1q_u8((uint8_t *)floats + 4 * i, vreinterpretq_u8_f32(vcvt_f32_f16(half)));
    }
    portable_widen_f16(source + 2 * i, floats + 4 * i, count - i);
}

static void neon_narrow_f16(const char *floats, char *target, size_t count) {
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {
        float32x4_t wide = vreinterpretq_f32_u8(vld1q_u8((const uint8_t *)floats + 4 * i));
        vst1_u8((uint8_t *)target + 2 * i, vreinterpret_u8_f16(vcvt_f16_f32(wide)));
    }
    portable_narrow_f16(floats + 4 * i, target + 2 * i, count - i);
}

PATH(ANY_PROCESSOR, neon, NULL)

const struct wc_path *const *wc_paths(void) {
    static const struct wc_path *const paths[] = {&neon, &portable, NULL};
    return paths;
}

#else

const struct wc_path *const *wc_paths(void) {
    static const struct wc_path *const paths[] = {&portable, NULL};
    return paths;
}

#endif

int wc_convert(const struct wc_path *path, const char *source, enum wc_format from, char *target, enum wc_format to,
               size_t count) {
    float storage[TILE + 16];
    char *tile = (char *)storage + (64 - (uintptr_t)storage % 64) % 64;
    size_t done = from == WC_BF16 && to == WC_F16 && path->bf16_to_f16 ? count / 16 * 16 : 0;
    int not_finite = done && path->bf16_to_f16(source, target, done);
    for (; done < count; done += TILE) {
        size_t n = count - done < TILE ? count - done : TILE;
        const char *in = source + done * wc_format_size[from];
        char *out = target + done * wc_format_size[to];
        if (from == to) {
            memcpy(out, in, n * wc_format_size[to]);
        } else if (from == WC_F32) {
            path->narrow[to](in, out, n);
        } else if (to == WC_F32) {
            path->widen[from](in, out, n);
        } else {
            path->widen[from](in, tile, n);
            path->narrow[to](tile, out, n);
        }
        not_finite |= to == WC_F32 ? path->not_finite[from](in, n) : path->not_finite[to](out, n); /* fewer bytes */
    }
    return not_finite;
}
