#include "lowrank.h"

enum { ROWS = 4, COLUMNS = 64, STRIP_FLOATS = 1 << 16 };

/* Each adds to the first `count` columns of some rows. The rows of `out` and of `right` are `columns` apart. */
typedef void adder(float *out, const float *left, const float *right, size_t count, size_t columns, size_t rank);

/* One row. Compilers vectorise this well enough for NEON and SSE. */
static void add_row(float *out, const float *left, const float *right, size_t count, size_t columns, size_t rank) {
    for (size_t start = 0; start < count; start += COLUMNS) {
        size_t width = count - start < COLUMNS ? count - start : COLUMNS;
        float sums[COLUMNS] = {0};
        for (size_t k = 0; k < rank; k++)
            for (size_t i = 0; i < width; i++) sums[i] += left[k] * right[k * columns + start + i];
        for (size_t i = 0; i < width; i++) out[start + i] += sums[i];
    }
}

#if defined(__x86_64__) && defined(__GNUC__)
/* ROWS rows and a multiple of COLUMNS, with the sums of ROWS by WIDE vectors in registers. */
#define DEFINE_TILES(name, instructions, LANES, WIDE)                                                           \
    __attribute__((target(instructions))) static void name(float *out, const float *left, const float *right,   \
                                                           size_t count, size_t columns, size_t rank) {         \
        typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));                    \
        for (size_t start = 0; start < count; start += WIDE * LANES) {                                          \
            vector sums[ROWS][WIDE] = {{{0}}};                                                                  \
            for (size_t k = 0; k < rank; k++) {                                                                 \
                const vector *from = (const vector *)(right + k * columns + start);                             \
                for (int row = 0; row < ROWS; row++)                                                            \
                    for (int i = 0; i < WIDE; i++) sums[row][i] += left[row * rank + k] * from[i];              \
            }                                                                                                   \
            for (int row = 0; row < ROWS; row++)                                                                \
                for (int i = 0; i < WIDE; i++) ((vector *)(out + row * columns + start))[i] += sums[row][i];    \
        }                                                                                                       \
    }
DEFINE_TILES(add_tiles_avx2, "avx2", 8, 2)
DEFINE_TILES(add_tiles_avx512, "avx512f", 16, 4)

static adder *widest_tiles(int lanes) {
    if (lanes >= 16 && __builtin_cpu_supports("avx512f")) return add_tiles_avx512;
    return lanes >= 8 && __builtin_cpu_supports("avx2") ? add_tiles_avx2 : NULL;
}
#else
static adder *widest_tiles(int lanes) { return NULL; }
#endif

void wc_add_product(float *out, const float *left, const float *right, size_t rows, size_t columns, size_t rank,
                    int lanes) {
    adder *add_tiles = widest_tiles(lanes);
    size_t tiled_rows = add_tiles ? rows / ROWS * ROWS : 0;
    size_t strip = (STRIP_FLOATS / COLUMNS / (rank + 1) + 1) * COLUMNS; /* That much of `right` stays in cache. */
    for (size_t start = 0; start < columns; start += strip) {
        size_t count = columns - start < strip ? columns - start : strip, tiled = count / COLUMNS * COLUMNS;
        for (size_t row = 0; row < tiled_rows; row += ROWS)
            add_tiles(out + row * columns + start, left + row * rank, right + start, tiled, columns, rank);
        for (size_t row = 0; row < rows; row++) {
            size_t done = row < tiled_rows ? tiled : 0, column = start + done;
            add_row(out + row * columns + column, left + row * rank, right + column, count - done, columns, rank);
        }
    }
}
