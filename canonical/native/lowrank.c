#include "lowrank.h"

enum { ROWS = 4, COLUMNS = 16, STRIP = 256 }; /* A tile's sums fill 8 registers; a strip of `right` stays in cache. */

static void add_row(float *out, const float *left, const float *right, size_t count, size_t columns, size_t rank) {
    float sums[STRIP];
    for (size_t column = 0; column < count; column++) sums[column] = 0;
    for (size_t k = 0; k < rank; k++)
        for (size_t column = 0; column < count; column++) sums[column] += left[k] * right[k * columns + column];
    for (size_t column = 0; column < count; column++) out[column] += sums[column];
}

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

static int has_tiles(void) { return __builtin_cpu_supports("avx2"); }

__attribute__((target("avx2"))) static void add_tiles(float *out, const float *left, const float *right, size_t count,
                                                      size_t columns, size_t rank) {
    for (size_t column = 0; column < count; column += COLUMNS) {
        __m256 sums[ROWS][2];
        for (int row = 0; row < ROWS; row++) sums[row][0] = sums[row][1] = _mm256_setzero_ps();
        for (size_t k = 0; k < rank; k++) {
            const float *from = right + k * columns + column;
            __m256 low = _mm256_loadu_ps(from), high = _mm256_loadu_ps(from + 8);
            for (int row = 0; row < ROWS; row++) {
                __m256 factor = _mm256_broadcast_ss(left + row * rank + k);
                sums[row][0] = _mm256_add_ps(sums[row][0], _mm256_mul_ps(factor, low));
                sums[row][1] = _mm256_add_ps(sums[row][1], _mm256_mul_ps(factor, high));
            }
        }
        for (int row = 0; row < ROWS; row++) {
            float *to = out + row * columns + column;
            _mm256_storeu_ps(to, _mm256_add_ps(_mm256_loadu_ps(to), sums[row][0]));
            _mm256_storeu_ps(to + 8, _mm256_add_ps(_mm256_loadu_ps(to + 8), sums[row][1]));
        }
    }
}
#else
static int has_tiles(void) { return 0; } /* Compilers vectorise add_row well enough for NEON. */
#define add_tiles(...) ((void)0)
#endif

void wc_add_product(float *out, const float *left, const float *right, size_t rows, size_t columns, size_t rank,
                    int wide) {
    size_t tiled_rows = wide && has_tiles() ? rows / ROWS * ROWS : 0;
    for (size_t start = 0; start < columns; start += STRIP) {
        size_t count = columns - start < STRIP ? columns - start : STRIP, tiled = count / COLUMNS * COLUMNS;
        for (size_t row = 0; row < tiled_rows; row += ROWS)
            add_tiles(out + row * columns + start, left + row * rank, right + start, tiled, columns, rank);
        for (size_t row = tiled < count ? 0 : tiled_rows; row < rows; row++) {
            size_t done = row < tiled_rows ? tiled : 0, column = start + done;
            add_row(out + row * columns + column, left + row * rank, right + column, count - done, columns, rank);
        }
    }
}
