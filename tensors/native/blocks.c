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

/* Without their signs, floats are ordered as their bits are. */
INLINE float peak_of(const float *values) {
    int32_t peak = 0;
    EACH(i, SMALL) {
        int32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        bits &= INT32_MAX;
        peak = bits > peak ? bits : peak;
    }
    return from_bits(peak);
}

/* The first value of the largest size, with its sign. */
INLINE float extreme_of(const float *values) {
    float peak = peak_of(values);
    int first = SMALL;
    EACH(i, SMALL) {
        int place = i | (fabsf(values[i]) == peak ? 0 : SMALL);
        first = place < first ? place : first;
    }
    return peak > 0 ? values[first] : 0;
}

/* A scale too small to invert is 0 in fp16. */
INLINE float inverse_of(float scale) { return fabsf(scale) >= FLT_MIN ? 1 / scale : 0; }

/* The scales come first in a loop of their own, so that no block waits for its divisions. */
INLINE void round_q8_0(const FLOATS values, size_t count, int8_t *__restrict codes, FLOATS scales) {
    for (size_t at = 0; at < count; at++) scales[at] = peak_of(values + at * SMALL) / 127;
    for (size_t at = 0; at < count; at++, values += SMALL, codes += SMALL) {
        float inverse = inverse_of(scales[at]);
        EACH(i, SMALL) { /* The float below 0.5 makes truncation round halves away from zero, and nothing else up. */
            float code = values[i] * inverse;
            codes[i] = (int8_t)(int32_t)(code + copysignf(0.49999997f, code));
        }
    }
}

INLINE void round_q4_0(const FLOATS values, size_t count, int8_t *__restrict codes, FLOATS scales) {
    for (size_t at = 0; at < count; at++) scales[at] = extreme_of(values + at * SMALL) / -8;
    for (size_t at = 0; at < count; at++, values += SMALL, codes += SMALL) {
        float inverse = inverse_of(scales[at]);
        EACH(i, SMALL) {
            int32_t code = (int32_t)(values[i] * inverse + 8.5f) - 8;
            codes[i] = (int8_t)(code < 7 ? code : 7);
        }
    }
}

#define DECODER(ATTRIBUTES, P, TYPE, VALUES, SIZE)                                                                     \
    ATTRIBUTES static void P##_decode_##TYPE(const uint8_t *blocks, size_t count, float *values) {                     \
        for (size_t at = 0; at < count; at++) decode_##TYPE(blocks + at * SIZE, values + at * VALUES);                 \
    }

#define TYPES(ATTRIBUTES, P)                                                                                           \
    ATTRIBUTES static void P##_round(int bits, const float *values, size_t count, int8_t *codes, float *scales) {      \
        if (bits == 8) round_q8_0(values, count, codes, scales);                                                       \
        if (bits == 4) round_q4_0(values, count, codes, scales);                                                       \
    }                                                                                                                  \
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

#if defined(__GNUC__) && defined(__x86_64__)
TYPES(__attribute__((target("avx2"))), avx2)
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

void wc_move_bits(const struct wc_move *given, const uint8_t *__restrict source, size_t source_stride,
                  uint8_t *__restrict target, size_t target_stride, size_t rows) {
    const struct wc_move own = *given, *move = &own;
    size_t count = move->count, done = 0;
    int shift = move->shift, place = move->place;
    uint64_t mask = ((1u << move->width) - 1) * 0x0101010101010101u;
#ifdef __GNUC__
    typedef uint64_t two_words __attribute__((vector_size(16)));
    MOVE(two_words)
#endif
    MOVE(uint64_t) MOVE(uint16_t) MOVE(uint8_t)
}
