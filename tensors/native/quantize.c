/* As in cast.c, the compiler vectorises branch-free loops once for each instruction set. */
#include "quantize.h"

#include <string.h>

enum { TILE = 1024 };

struct loops {
    void (*peak[2])(const char *source, size_t count, char *peak);                   /* 16-bit, 32-bit */
    void (*round[2])(const char *floats, size_t count, float scale, uint8_t *codes); /* int8, e4m3 */
    void (*nvfp4)(const char *floats, size_t groups, float global_scale, uint8_t *target, int wants_codes);
    void (*dequantize[WC_KINDS_OF_CODES])(const char *codes, const struct wc_run *runs, size_t count,
                                          const float *levels, const float *zeros, const float *scales, char *target);
};

/* Adding 1.5 * 2^23 makes the hardware round, and leaves the integer in the low bits. */
static inline uint8_t to_int8(float value) {
    uint32_t bits;
    value += 12582912.0f;
    memcpy(&bits, &value, sizeof bits);
    return (uint8_t)bits;
}

/* The same with 2^20 times the value's power of two, which keeps three bits after the point. Below 2^-6 the step
 * stays fixed. It needs no test for NaN or overflow, so it takes half the time of the general cast. */
static inline uint8_t to_e4m3(float value) {
    enum { LEAST_NORMAL = (127 - 6) << 23 };
    uint32_t bits, sum;
    float magnitude, magic;
    memcpy(&bits, &value, sizeof bits);
    uint32_t unsigned_bits = bits & 0x7fffffffu;
    int32_t power = (int32_t)(bits & 0x7f800000u);
    power = power > LEAST_NORMAL ? power : LEAST_NORMAL;
    uint32_t magic_bits = (uint32_t)power + (20u << 23);
    memcpy(&magnitude, &unsigned_bits, sizeof magnitude);
    memcpy(&magic, &magic_bits, sizeof magic);
    magnitude += magic;
    memcpy(&sum, &magnitude, sizeof sum);
    return (uint8_t)((sum + ((uint32_t)(power - LEAST_NORMAL) >> 20)) | (bits >> 31 << 7));
}

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline int32_t larger(int32_t a, int32_t b) { return a > b ? a : b; }

/* For bits of floats that are not negative. */
static inline int32_t clamp_bits(int32_t bits, float low, float high) {
    bits = bits > (int32_t)bits_of(low) ? bits : (int32_t)bits_of(low);
    return bits < (int32_t)bits_of(high) ? bits : (int32_t)bits_of(high);
}

/* As to_e4m3, with one bit after the point, and saturating at 6. Only a value below zero gets a sign. */
static inline uint8_t to_e2m1(float value) {
    uint32_t bits = bits_of(value);
    int32_t magnitude = clamp_bits((int32_t)(bits & 0x7fffffffu), 0.0f, 6.0f);
    uint32_t power = (uint32_t)clamp_bits(magnitude & 0x7f800000, 1.0f, 4.0f);
    uint32_t sum = bits_of(float_of((uint32_t)magnitude) + float_of(power + (22u << 23)));
    return (uint8_t)((sum + ((power - bits_of(1.0f)) >> 22)) | (uint32_t)(bits > 0x80000000u) << 3);
}

/* The scale of a group, in the range of e4m3 but not yet rounded to it. A group of zeros gets 1, as in ModelOpt. */
static inline float group_scale(float peak, float global_scale) {
    int32_t wanted = (int32_t)bits_of(peak / (6.0f * global_scale));
    return float_of((uint32_t)clamp_bits(wanted ? wanted : (int32_t)bits_of(1.0f), 1.0f / 512, 448.0f));
}

static inline float nearest_e4m3(float positive) {
    uint32_t power = (uint32_t)clamp_bits((int32_t)(bits_of(positive) & 0x7f800000u), 1.0f / 64, 256.0f);
    float magic = float_of(power + (20u << 23));
    return (positive + magic) - magic;
}

/* A tile of groups. Halving the tile four times over finds each group's peak with whole vectors. */
#define NVFP4(ATTRIBUTES, NAME)                                                                                        \
    ATTRIBUTES static void NAME(const char *floats, size_t groups, float global_scale, uint8_t *target,               \
                                int wants_codes) {                                                                     \
        int32_t values[TILE], halves[TILE];                                                                            \
        float scales[TILE / 16], divisors[TILE];                                                                       \
        uint8_t codes[TILE];                                                                                           \
        size_t count = 16 * groups;                                                                                    \
        memcpy(values, floats, count * sizeof *values);                                                                \
        int32_t *by_2 = halves, *by_4 = by_2 + TILE / 2, *by_8 = by_4 + TILE / 4, *by_16 = by_8 + TILE / 8;            \
        for (size_t i = 0; i < count / 2; i++)                                                                         \
            by_2[i] = larger(values[2 * i] & INT32_MAX, values[2 * i + 1] & INT32_MAX);                                \
        for (size_t i = 0; i < count / 4; i++) by_4[i] = larger(by_2[2 * i], by_2[2 * i + 1]);                         \
        for (size_t i = 0; i < count / 8; i++) by_8[i] = larger(by_4[2 * i], by_4[2 * i + 1]);                         \
        for (size_t i = 0; i < groups; i++) by_16[i] = larger(by_8[2 * i], by_8[2 * i + 1]);                           \
        for (size_t i = 0; i < groups; i++) scales[i] = group_scale(float_of((uint32_t)by_16[i]), global_scale);       \
        if (!wants_codes) {                                                                                            \
            for (size_t i = 0; i < groups; i++) target[i] = to_e4m3(scales[i]);                                        \
            return;                                                                                                    \
        }                                                                                                              \
        for (size_t i = 0; i < groups; i++) scales[i] = nearest_e4m3(scales[i]) * global_scale;                        \
        for (size_t i = 0; i < groups; i++)                                                                            \
            for (size_t j = 0; j < 16; j++) divisors[16 * i + j] = scales[i];                                          \
        for (size_t i = 0; i < count; i++) codes[i] = to_e2m1(float_of((uint32_t)values[i]) / divisors[i]);            \
        for (size_t i = 0; i < count / 2; i++) target[i] = (uint8_t)(codes[2 * i] | codes[2 * i + 1] << 4);            \
    }

/* Without their signs, floats are ordered as their bits are. */
#define PEAK(ATTRIBUTES, NAME, TYPE, MAGNITUDE)                                                                        \
    ATTRIBUTES static void NAME(const char *source, size_t count, char *peak) {                                        \
        TYPE largest = 0;                                                                                              \
        for (size_t i = 0; i < count; i++) {                                                                           \
            TYPE x;                                                                                                    \
            memcpy(&x, source + i * sizeof x, sizeof x);                                                               \
            x &= MAGNITUDE;                                                                                            \
            largest = x > largest ? x : largest;                                                                       \
        }                                                                                                              \
        memcpy(peak, &largest, sizeof largest);                                                                        \
    }

#define ROUND(ATTRIBUTES, NAME, TO_CODE)                                                                               \
    ATTRIBUTES static void NAME(const char *__restrict floats, size_t count, float scale, uint8_t *__restrict codes) { \
        for (size_t i = 0; i < count; i++) {                                                                           \
            float x;                                                                                                   \
            memcpy(&x, floats + i * sizeof x, sizeof x);                                                               \
            codes[i] = TO_CODE(x / scale);                                                                             \
        }                                                                                                              \
    }

#define DEQUANTIZE(ATTRIBUTES, NAME, TYPE, LEVEL)                                                                      \
    ATTRIBUTES static void NAME(const char *__restrict codes, const struct wc_run *runs, size_t count,                 \
                                const float *__restrict levels, const float *zeros, const float *scales,               \
                                char *__restrict target) {                                                             \
        for (size_t run = 0, start = 0; run < count; start = runs[run++].end) {                                        \
            const float zero = zeros[runs[run].group], scale = scales[runs[run].group];                                \
            for (size_t i = start, end = runs[run].end; i < end; i++) {                                                \
                TYPE code;                                                                                             \
                memcpy(&code, codes + i * sizeof code, sizeof code);                                                   \
                float value = (LEVEL - zero) * scale;                                                                  \
                memcpy(target + i * sizeof value, &value, sizeof value);                                               \
            }                                                                                                          \
        }                                                                                                              \
    }

#define LOOPS(ATTRIBUTES, P)                                                                                           \
    PEAK(ATTRIBUTES, P##_peak_16, int16_t, INT16_MAX)                                                                  \
    PEAK(ATTRIBUTES, P##_peak_32, int32_t, INT32_MAX)                                                                  \
    ROUND(ATTRIBUTES, P##_round_int8, to_int8)                                                                         \
    ROUND(ATTRIBUTES, P##_round_e4m3, to_e4m3)                                                                         \
    NVFP4(ATTRIBUTES, P##_nvfp4)                                                                                       \
    DEQUANTIZE(ATTRIBUTES, P##_from_unsigned, uint8_t, code)                                                           \
    DEQUANTIZE(ATTRIBUTES, P##_from_signed, int8_t, code)                                                              \
    DEQUANTIZE(ATTRIBUTES, P##_from_floats, float, code)                                                               \
    DEQUANTIZE(ATTRIBUTES, P##_from_indices, uint8_t, levels[code])                                                    \
    static const struct loops P = {{P##_peak_16, P##_peak_32}, {P##_round_int8, P##_round_e4m3}, P##_nvfp4,            \
                                   {P##_from_unsigned, P##_from_signed, P##_from_floats, P##_from_indices}};

#define ANY_PROCESSOR
LOOPS(ANY_PROCESSOR, portable)

#if defined(__GNUC__) && defined(__x86_64__)
LOOPS(__attribute__((target("avx2"))), avx2)
LOOPS(__attribute__((target("avx512bw,avx512dq,avx512vl"))), avx512)
static const struct loops *loops_for(const struct wc_path *path) {
    if (strcmp(path->name, "avx2")) return &portable;
    return __builtin_cpu_supports("avx512bw") ? &avx512 : &avx2;
}
#else
static const struct loops *loops_for(const struct wc_path *path) { return &portable; }
#endif

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

void wc_peaks(const struct wc_path *path, const char *source, enum wc_format format, size_t count, size_t group,
              char *peaks) {
    const struct loops *loops = loops_for(path);
    size_t size = wc_format_size[format];
    for (size_t done = 0; done < count; done += group, peaks += size)
        loops->peak[format == WC_F32](source + done * size, least(group, count - done), peaks);
}

void wc_quantize(const struct wc_path *path, const char *source, enum wc_format format, size_t count, size_t group,
                 const char *scales, char *target, int fp8) {
    const struct loops *loops = loops_for(path);
    float tile[TILE], scale = 1;
    size_t group_end = 0;
    for (size_t start = 0; start < count; start += TILE) {
        size_t end = least(start + TILE, count);
        const char *floats = source + start * wc_format_size[format];
        if (format != WC_F32) {
            path->widen[format](floats, (char *)tile, end - start);
            floats = (const char *)tile;
        }
        for (size_t at = start; at < end; at = least(group_end, end)) {
            if (at == group_end) {
                memcpy(&scale, scales, sizeof scale);
                scales += sizeof scale;
                group_end += group;
            }
            loops->round[fp8](floats + (at - start) * sizeof scale, least(group_end, end) - at, scale,
                              (uint8_t *)target + at);
        }
    }
}

void wc_nvfp4(const struct wc_path *path, const char *source, enum wc_format format, size_t count, float global_scale,
              char *target, int wants_codes) {
    const struct loops *loops = loops_for(path);
    float tile[TILE];
    for (size_t start = 0; start < count; start += TILE) {
        size_t length = least(TILE, count - start);
        const char *floats = source + start * wc_format_size[format];
        if (format != WC_F32) {
            path->widen[format](floats, (char *)tile, length);
            floats = (const char *)tile;
        }
        loops->nvfp4(floats, length / 16, global_scale, (uint8_t *)target + start / (wants_codes ? 2 : 16), wants_codes);
    }
}

void wc_dequantize(const struct wc_path *path, enum wc_codes kind, const char *codes, const struct wc_run *runs,
                   size_t count, const float *levels, const float *zeros, const float *scales, char *target) {
    loops_for(path)->dequantize[kind](codes, runs, count, levels, zeros, scales, target);
}
