#include "transpose.h"

#include <string.h>

/* SSE2 and NEON are part of x86-64 and AArch64, so neither needs a choice at run time. */
#if defined(__SSE2__) || defined(_M_X64)
#include <emmintrin.h>
typedef __m128i lanes;
#define LOAD(at) _mm_loadu_si128((const lanes *)(at))
#define STORE(at, value) _mm_storeu_si128((lanes *)(at), value)
#define ZIP_LOW _mm_unpacklo_epi16
#define ZIP_HIGH _mm_unpackhi_epi16
#define ZIP_LOW_32 _mm_unpacklo_epi32
#define ZIP_HIGH_32 _mm_unpackhi_epi32
#elif defined(__aarch64__)
#include <arm_neon.h>
typedef uint16x8_t lanes;
#define LOAD(at) vreinterpretq_u16_u8(vld1q_u8((const uint8_t *)(at)))
#define STORE(at, value) vst1q_u8((uint8_t *)(at), vreinterpretq_u8_u16(value))
#define ZIP_LOW vzip1q_u16
#define ZIP_HIGH vzip2q_u16
#define ZIP_LOW_32(a, b) vreinterpretq_u16_u32(vzip1q_u32(vreinterpretq_u32_u16(a), vreinterpretq_u32_u16(b)))
#define ZIP_HIGH_32(a, b) vreinterpretq_u16_u32(vzip2q_u32(vreinterpretq_u32_u16(a), vreinterpretq_u32_u16(b)))
#endif

#ifdef __GNUC__
#define PREFETCH(at) __builtin_prefetch(at, 1)
#else
#define PREFETCH(at) ((void)(at))
#endif

enum { BLOCK = 8, CACHE_LINE = 64 };

static inline void transpose_elements(const char *source, size_t source_stride, char *target, size_t target_stride,
                                      size_t rows, size_t columns, size_t size) {
    for (size_t column = 0; column < columns; column++)
        for (size_t row = 0; row < rows; row++)
            memcpy(target + column * target_stride + row * size, source + row * source_stride + column * size, size);
}

static inline void transpose_block_16(const char *source, size_t source_stride, char *target, size_t target_stride) {
#ifdef LOAD
    /* Three perfect shuffles transpose eight vectors of eight lanes. */
    lanes rows[BLOCK], mixed[BLOCK];
    for (int i = 0; i < BLOCK; i++) rows[i] = LOAD(source + i * source_stride);
    for (int pass = 0; pass < 3; pass++) {
        for (int i = 0; i < BLOCK / 2; i++) {
            mixed[2 * i] = ZIP_LOW(rows[i], rows[i + BLOCK / 2]);
            mixed[2 * i + 1] = ZIP_HIGH(rows[i], rows[i + BLOCK / 2]);
        }
        for (int i = 0; i < BLOCK; i++) rows[i] = mixed[i];
    }
    for (int i = 0; i < BLOCK; i++) STORE(target + i * target_stride, rows[i]);
#else
    transpose_elements(source, source_stride, target, target_stride, BLOCK, BLOCK, 2);
#endif
}

static inline void transpose_block_32(const char *source, size_t source_stride, char *target, size_t target_stride) {
#ifdef LOAD
    for (int column = 0; column < BLOCK; column += 4)
        for (int row = 0; row < BLOCK; row += 4) {
            const char *from = source + row * source_stride + column * 4;
            char *to = target + column * target_stride + row * 4;
            lanes a = LOAD(from), b = LOAD(from + source_stride);
            lanes c = LOAD(from + 2 * source_stride), d = LOAD(from + 3 * source_stride);
            lanes low[2] = {ZIP_LOW_32(a, c), ZIP_HIGH_32(a, c)}, high[2] = {ZIP_LOW_32(b, d), ZIP_HIGH_32(b, d)};
            for (int i = 0; i < 2; i++) {
                STORE(to + 2 * i * target_stride, ZIP_LOW_32(low[i], high[i]));
                STORE(to + (2 * i + 1) * target_stride, ZIP_HIGH_32(low[i], high[i]));
            }
        }
#else
    transpose_elements(source, source_stride, target, target_stride, BLOCK, BLOCK, 4);
#endif
}

void wc_transpose(const char *source, size_t source_stride, char *target, size_t target_stride, size_t rows,
                  size_t columns, size_t size) {
    for (size_t column = 0; column < columns; column += BLOCK) {
        size_t width = columns - column < BLOCK ? columns - column : BLOCK;
        for (size_t row = 0; row < rows; row += BLOCK) {
            size_t height = rows - row < BLOCK ? rows - row : BLOCK;
            const char *from = source + row * source_stride + column * size;
            char *to = target + column * target_stride + row * size;
            /* The target's rows are too short and too far apart for the processor to see the next ones coming. */
            if (row * size % CACHE_LINE == 0 || row + BLOCK >= rows)
                for (size_t next = BLOCK; next < 2 * BLOCK && column + next < columns; next++)
                    PREFETCH(to + next * target_stride);
            /* A constant size turns each memcpy into one move. */
            if (size == 2 && width == BLOCK && height == BLOCK)
                transpose_block_16(from, source_stride, to, target_stride);
            else if (size == 4 && width == BLOCK && height == BLOCK)
                transpose_block_32(from, source_stride, to, target_stride);
            else if (size == 1)
                transpose_elements(from, source_stride, to, target_stride, height, width, 1);
            else
                transpose_elements(from, source_stride, to, target_stride, height, width, size);
        }
    }
}
