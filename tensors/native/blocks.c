/* As in cast.c, the compiler vectorises plain loops once for each instruction set. Every block starts with an fp16
 * scale, except Q6_K's, which ends with it. The arithmetic is in the order that gives llama.cpp's bits. */
#include "blocks.h"

#include <float.h>
#include <math.h>
#include <string.h>

#if defined(__GNUC__)
#define INLINE static inline __attribute__((always_inline))
#define KEEP_LOOP _Pragma("GCC unroll 1") /* Unrolled first, a short loop is not vectorised. */
#else
#define INLINE static __forceinline
#define KEEP_LOOP
#endif
#define EACH(I, COUNT) KEEP_LOOP for (int I = 0; I < (COUNT); I++)
#define BYTES const uint8_t *__restrict
#define FLOATS float *__restrict
#define SIGN 0x80000000u

enum { SMALL = 32, LARGE = 256, TILE = 64 };

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float half_at(const uint8_t *bytes) {
    uint32_t magnitude = bytes[0] | (bytes[1] & 0x7fu) << 8;
    float value = magnitude < 0x400    ? magnitude * 0x1p-24f
                  : magnitude < 0x7c00 ? from_bits((magnitude << 13) + (112u << 23))
                                       : from_bits(magnitude << 13 | 0x7f800000u);
    return bytes[1] & 0x80 ? -value : value;
}

INLINE void decode_q8_0(BYTES block, FLOATS out) {
    float scale = half_at(block);
    EACH(i, 32) out[i] = scale * (int8_t)block[2 + i];
}

INLINE void decode_q4_0(BYTES block, FLOATS out) {
    float scale = half_at(block);
    EACH(i, 16) {
        out[i] = scale * ((block[2 + i] & 15) - 8);
        out[16 + i] = scale * ((block[2 + i] >> 4) - 8);
    }
}

INLINE void decode_q5_0(BYTES block, FLOATS out) {
    static const uint16_t bit[16] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    float scale = half_at(block);
    uint16_t first = block[2] | block[3] << 8, second = block[4] | block[5] << 8;
    EACH(i, 16) {
        out[i] = scale * ((block[6 + i] & 15) - (first & bit[i] ? 0 : 16));
        out[16 + i] = scale * ((block[6 + i] >> 4) - (second & bit[i] ? 0 : 16));
    }
}

/* Q4_K and Q5_K pack a scale and a minimum of six bits for each of eight runs into twelve bytes. */
INLINE void run_factors(BYTES block, FLOATS scales, FLOATS minimums) {
    float scale = half_at(block), minimum = half_at(block + 2);
    const uint8_t *packed = block + 4;
    for (int run = 0; run < 4; run++) {
        scales[run] = scale * (packed[run] & 63);
        minimums[run] = minimum * (packed[4 + run] & 63);
        scales[4 + run] = scale * ((packed[8 + run] & 15) | packed[run] >> 6 << 4);
        minimums[4 + run] = minimum * (packed[8 + run] >> 4 | packed[4 + run] >> 6 << 4);
    }
}

INLINE void decode_q4_k(BYTES block, FLOATS out) {
    float scales[8], minimums[8];
    run_factors(block, scales, minimums);
    for (int run = 0; run < 8; run += 2, out += 64) {
        const uint8_t *codes = block + 16 + 16 * run;
        EACH(i, 32) {
            out[i] = scales[run] * (codes[i] & 15) - minimums[run];
            out[32 + i] = scales[run + 1] * (codes[i] >> 4) - minimums[run + 1];
        }
    }
}

INLINE void decode_q5_k(BYTES block, FLOATS out) {
    float scales[8], minimums[8];
    run_factors(block, scales, minimums);
    for (int run = 0; run < 8; run += 2, out += 64) {
        const uint8_t *high = block + 16, *codes = block + 48 + 16 * run;
        EACH(i, 32) {
            out[i] = scales[run] * ((codes[i] & 15) | (high[i] >> run & 1) << 4) - minimums[run];
            out[32 + i] = scales[run + 1] * (codes[i] >> 4 | (high[i] >> run & 2) << 3) - minimums[run + 1];
        }
    }
}

INLINE void decode_q6_k(BYTES block, FLOATS out) {
    float scale = half_at(block + 208);
    int8_t codes[LARGE];
    for (int half = 0; half < 2; half++) {
        const uint8_t *low = block + 64 * half, *high = block + 128 + 32 * half;
        int8_t *code = codes + 128 * half;
        EACH(i, 32) {
            code[i] = ((low[i] & 15) | (high[i] & 3) << 4) - 32;
            code[32 + i] = ((low[32 + i] & 15) | (high[i] & 12) << 2) - 32;
            code[64 + i] = (low[i] >> 4 | (high[i] & 48)) - 32;
            code[96 + i] = (low[32 + i] >> 4 | (high[i] & 192) >> 2) - 32;
        }
    }
    for (int run = 0; run < 16; run++) {
        float factor = scale * (int8_t)block[192 + run];
        EACH(i, 16) out[16 * run + i] = factor * codes[16 * run + i];
    }
}

INLINE uint32_t bits_at(const float *value) {
    uint32_t bits;
    memcpy(&bits, value, sizeof bits);
    return bits;
}

INLINE int32_t larger(int32_t a, int32_t b) { return a > b ? a : b; }

/* The largest of each block's bits, as signed integers, after `keep` and `flip`. Halving a whole tile again and again
 * finds them with whole vectors. */
INLINE void largest_bits(const FLOATS values, size_t count, uint32_t keep, uint32_t flip, int32_t *__restrict largest) {
    int32_t by_4[TILE * 8], by_8[TILE * 4], by_16[TILE * 2];
#define KEY(i) (int32_t)((bits_at(values + at * SMALL + (i)) & keep) ^ flip)
    for (size_t at = 0; at < count; at++)
        EACH(i, 8) by_4[8 * at + i] = larger(larger(KEY(i), KEY(i + 8)), larger(KEY(i + 16), KEY(i + 24)));
    for (size_t i = 0; i < 4 * count; i++) by_8[i] = larger(by_4[2 * i], by_4[2 * i + 1]);
    for (size_t i = 0; i < 2 * count; i++) by_16[i] = larger(by_8[2 * i], by_8[2 * i + 1]);
    for (size_t i = 0; i < count; i++) largest[i] = larger(by_16[2 * i], by_16[2 * i + 1]);
}

/* Scales that are too small to invert are 0 in fp16. A mask stands for `?:`, as in cast.c. */
INLINE void invert(const FLOATS scales, size_t count, FLOATS inverses) {
    for (size_t at = 0; at < count; at++) {
        float inverse = 1 / scales[at];
        inverses[at] = from_bits(bits_at(&inverse) & -(uint32_t)(fabsf(scales[at]) >= FLT_MIN));
    }
}

/* Without their signs, floats are ordered as their bits are. */
INLINE void round_q8_0(const FLOATS values, size_t count, int8_t *__restrict codes, FLOATS scales) {
    int32_t peaks[TILE];
    float inverses[TILE];
    largest_bits(values, count, INT32_MAX, 0, peaks);
    for (size_t at = 0; at < count; at++) scales[at] = from_bits(peaks[at]) / 127;
    invert(scales, count, inverses);
    for (size_t at = 0; at < count; at++, values += SMALL, codes += SMALL) {
        EACH(i, SMALL) { /* The float below 0.5 makes truncation round halves away from zero, and nothing else up. */
            float code = values[i] * inverses[at];
            codes[i] = (int8_t)(int32_t)(code + copysignf(0.49999997f, code));
        }
    }
}

/* The first value of that size. */
INLINE float first_of_size(const float *values, float size) {
    int place = 0;
    while (place < SMALL - 1 && fabsf(values[place]) != size) place++;
    return values[place];
}

/* A block's scale is its first value of the largest size, divided by -8. */
INLINE void round_q4_0(const FLOATS values, size_t count, int8_t *__restrict codes, FLOATS scales) {
    int32_t above[TILE], below[TILE]; /* The largest sizes on each side of zero, or less than 0 if there are none. */
    float inverses[TILE];
    largest_bits(values, count, UINT32_MAX, 0, above);
    largest_bits(values, count, UINT32_MAX, SIGN, below);
    for (size_t at = 0; at < count; at++)
        scales[at] = from_bits(below[at] > larger(above[at], 0) ? below[at] | SIGN : larger(above[at], 0)) / -8;
    for (size_t at = 0; at < count; at++)
        if (above[at] == below[at] && above[at] > 0)
            scales[at] = first_of_size(values + at * SMALL, from_bits(above[at])) / -8;
    invert(scales, count, inverses);
    for (size_t at = 0; at < count; at++, values += SMALL, codes += SMALL) {
        EACH(i, SMALL) {
            int32_t code = (int32_t)(values[i] * inverses[at] + 8.5f) - 8;
            codes[i] = (int8_t)(code < 7 ? code : 7);
        }
    }
}

#define DECODER(ATTRIBUTES, P, TYPE, VALUES, SIZE)                                                                     \
    ATTRIBUTES static void P##_decode_##TYPE(const uint8_t *blocks, size_t count, float *values) {                     \
        for (size_t at = 0; at < count; at++) decode_##TYPE(blocks + at * SIZE, values + at * VALUES);                 \
    }

#define ROUNDER(ATTRIBUTES, P)                                                                                         \
    ATTRIBUTES static void P##_round(int bits, const float *values, size_t count, int8_t *codes, float *scales) {      \
        if (bits == 8) round_q8_0(values, count, codes, scales);                                                       \
        if (bits == 4) round_q4_0(values, count, codes, scales);                                                       \
    }

#define TYPES(ATTRIBUTES, P)                                                                                           \
    DECODER(ATTRIBUTES, P, q8_0, SMALL, 34)                                                                            \
    DECODER(ATTRIBUTES, P, q4_0, SMALL, 18)                                                                            \
    DECODER(ATTRIBUTES, P, q5_0, SMALL, 22)                                                                            \
    DECODER(ATTRIBUTES, P, q4_k, LARGE, 144)                                                                           \
    DECODER(ATTRIBUTES, P, q5_k, LARGE, 176)                                                                           \
    DECODER(ATTRIBUTES, P, q6_k, LARGE, 210)                                                                           \
    static const struct wc_block_type P[] = {                                                                          \
        {"Q8_0", SMALL, 34, P##_decode_q8_0},                                                                          \
        {"Q4_0", SMALL, 18, P##_decode_q4_0},                                                                          \
        {"Q5_0", SMALL, 22, P##_decode_q5_0},                                                                          \
        {"Q4_K", LARGE, 144, P##_decode_q4_k},                                                                         \
        {"Q5_K", LARGE, 176, P##_decode_q5_k},                                                                         \
        {"Q6_K", LARGE, 210, P##_decode_q6_k},                                                                         \
        {NULL, 0, 0, NULL},                                                                                            \
    };

#define ANY_PROCESSOR
TYPES(ANY_PROCESSOR, portable)
ROUNDER(ANY_PROCESSOR, portable)

#if defined(__GNUC__) && defined(__x86_64__)
TYPES(__attribute__((target("avx2"))), avx2)
ROUNDER(__attribute__((target("avx2"))), narrow)
ROUNDER(__attribute__((target("avx512bw,avx512dq,avx512vl"))), wide)
#define avx2_round (__builtin_cpu_supports("avx512bw") ? wide_round : narrow_round)
#define FOR_PATH(path, SUFFIX) (strcmp(path->name, "avx2") ? portable##SUFFIX : avx2##SUFFIX)
#else
#define FOR_PATH(path, SUFFIX) portable##SUFFIX
#endif

const struct wc_block_type *wc_block_type(const struct wc_path *path, const char *name) {
    const struct wc_block_type *type = FOR_PATH(path, );
    while (type->name && strcmp(type->name, name)) type++;
    return type->name ? type : NULL;
}

int wc_ggml_nearest(const struct wc_path *path, const char *source, enum wc_format format, size_t count, int bits,
                    int8_t *codes, char *halves) {
    float values[TILE * SMALL], scales[TILE];
    int overflows = 0;
    for (size_t done = 0; done < count; done += TILE) {
        size_t now = count - done < TILE ? count - done : TILE;
        const char *start = source + done * SMALL * wc_format_size[format];
        if (format == WC_F32)
            memcpy(values, start, now * SMALL * sizeof *values);
        else
            path->widen[format](start, (char *)values, now * SMALL);
        FOR_PATH(path, _round)(bits, values, now, codes + done * SMALL, scales);
        overflows |= wc_convert(path, (const char *)scales, WC_F32, halves + 2 * done, WC_F16, now);
    }
    return overflows;
}

/* One move in `rows` rows, WORD's bytes at a time. */
#define MOVE(WORD)                                                                                                     \
    for (; count - done >= sizeof(WORD); done += sizeof(WORD))                                                         \
        for (size_t row = 0; row < rows; row++) {                                                                      \
            WORD from, to;                                                                                             \
            memcpy(&from, source + row * source_stride + move->first + done, sizeof from);                             \
            memcpy(&to, target + row * target_stride + move->start + done, sizeof to);                                 \
            to |= (WORD)((from >> shift & mask) << place);                                                             \
            memcpy(target + row * target_stride + move->start + done, &to, sizeof to);                                 \
        }

/* The same for whole bytes, which share their place with nothing. */
#define COPY(COUNT)                                                                                                    \
    for (; move->width == 8 && count - done >= COUNT; done += COUNT)                                                   \
        for (size_t row = 0; row < rows; row++)                                                                        \
            memcpy(target + row * target_stride + move->start + done,                                                  \
                   source + row * source_stride + move->first + done, COUNT);

void wc_move_bits(const struct wc_move *given, const uint8_t *__restrict source, size_t source_stride,
                  uint8_t *__restrict target, size_t target_stride, size_t rows) {
    const struct wc_move own = *given, *move = &own;
    size_t count = move->count, done = 0;
    int shift = move->shift, place = move->place;
    uint64_t mask = ((1u << move->width) - 1) * 0x0101010101010101u;
    COPY(32) COPY(16) COPY(2) COPY(1)
#ifdef __GNUC__
    typedef uint64_t two_words __attribute__((vector_size(16)));
    MOVE(two_words)
#endif
    MOVE(uint64_t) MOVE(uint16_t) MOVE(uint8_t)
}
