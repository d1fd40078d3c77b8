/* Each loop over `r` runs across the 16 rows of a tile, and becomes vector code. No sum is ever reordered. */
#include "int4_tiles.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

enum { ROWS = 16, GROUP = 32, CODE_BYTES = ROWS * GROUP / 2, BLOCK_BYTES = CODE_BYTES + 2 * ROWS };
enum { SCALES_TRIED = 6, SCALE_SHIFT = 18, LEAST_SCALE = (127 - 26) << 5, MOST_SCALE = LEAST_SCALE + 1023 };

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define EACH_ROW _Pragma("GCC unroll 1") for (int r = 0; r < ROWS; r++)
#else
#define INLINE static inline
#define EACH_ROW for (int r = 0; r < ROWS; r++)
#endif

INLINE float nearest(float value) { return (value + 12582912.f) - 12582912.f; }
INLINE float larger(float a, float b) { return a > b ? a : b; }
INLINE float smaller(float a, float b) { return a < b ? a : b; }

INLINE float scale_of(int32_t index) {
    float scale;
    index <<= SCALE_SHIFT;
    memcpy(&scale, &index, sizeof scale);
    return scale;
}

INLINE int32_t index_above(float scale) {
    int32_t bits;
    memcpy(&bits, &scale, sizeof bits);
    bits = (bits >> SCALE_SHIFT) + 1;
    return bits < LEAST_SCALE ? LEAST_SCALE : bits;
}

/* Returns whether every row found a scale. */
INLINE int search(float x[GROUP][ROWS], int32_t *best_index, float *best_zero) {
    float low[ROWS] = {0}, high[ROWS] = {0}, best_error[ROWS];
    for (int c = 0; c < GROUP; c++) {
        EACH_ROW {
            low[r] = smaller(low[r], x[c][r]);
            high[r] = larger(high[r], x[c][r]);
        }
    }
    EACH_ROW best_error[r] = INFINITY, best_index[r] = LEAST_SCALE, best_zero[r] = 0;

    for (int attempt = 0; attempt < SCALES_TRIED; attempt++) {
        int32_t index[ROWS];
        float inverse[ROWS], errors[4][ROWS];
        EACH_ROW {
            index[r] = index_above((high[r] - low[r]) / 16) + attempt;
            index[r] = index[r] < MOST_SCALE ? index[r] : MOST_SCALE;
            inverse[r] = 1 / scale_of(index[r]);
            errors[0][r] = errors[1][r] = errors[2][r] = errors[3][r] = 0;
        }
        for (int c = 0; c < GROUP; c++) {
            EACH_ROW {
                for (int quarter = 0; quarter < 4; quarter++) {
                    float code = x[c][r] * inverse[r] + quarter / 4.f, miss = code - nearest(code);
                    errors[quarter][r] += miss * miss;
                }
            }
        }
        for (int quarter = 0; quarter < 4; quarter++) {
            EACH_ROW {
                float zero = nearest(-low[r] * inverse[r] - quarter / 4.f);
                zero = larger(zero, 0) + quarter / 4.f;
                float error = errors[quarter][r] * scale_of(index[r]) * scale_of(index[r]);
                int better = (error < best_error[r]) & (high[r] * inverse[r] + zero <= 15.5f);
                best_error[r] = better ? error : best_error[r];
                best_index[r] = better ? index[r] : best_index[r];
                best_zero[r] = better ? zero : best_zero[r];
            }
        }
    }
    int found = 1;
    EACH_ROW found &= best_error[r] < INFINITY;
    return found;
}

INLINE int round_block(const char *source, size_t stride, unsigned char *block) {
    float x[GROUP][ROWS], zero[ROWS], inverse[ROWS];
    int32_t index[ROWS];
    for (int r = 0; r < ROWS; r++)
        for (int c = 0; c < GROUP; c++) memcpy(&x[c][r], source + r * stride + c * sizeof(float), sizeof(float));
    if (!search(x, index, zero)) return 0;

    uint32_t words[GROUP / 8][ROWS] = {{0}};
    uint16_t grids[ROWS];
    EACH_ROW inverse[r] = 1 / scale_of(index[r]);
    EACH_ROW grids[r] = (uint16_t)((index[r] - LEAST_SCALE) << 6 | (int32_t)(zero[r] * 4));
    for (int c = 0; c < GROUP; c++) {
        int shift = c % 4 * 8 + c / 4 % 2 * 4;
        EACH_ROW {
            int32_t code = (int32_t)nearest(x[c][r] * inverse[r] + zero[r]);
            words[c / 8][r] |= (uint32_t)(code < 0 ? 0 : code > 15 ? 15 : code) << shift;
        }
    }
    memcpy(block, words, CODE_BYTES);
    memcpy(block + CODE_BYTES, grids, sizeof grids);
    return 1;
}

#define DEFINE_ROUNDING(name)                                                                                      \
    static int name(const struct matrix *source, const struct matrix *target) {                                    \
        int found = 1;                                                                                             \
        for (size_t tile = 0; tile < target->rows; tile++)                                                         \
            for (size_t group = 0; group < source->columns / GROUP; group++)                                       \
                found &= round_block(source->data + tile * ROWS * source->stride + group * GROUP * sizeof(float),  \
                                     source->stride,                                                               \
                                     (unsigned char *)target->data + tile * target->stride + group * BLOCK_BYTES); \
        return found;                                                                                              \
    }

DEFINE_ROUNDING(round_portably)
#if defined(__x86_64__) && defined(__GNUC__)
__attribute__((target("avx2"))) DEFINE_ROUNDING(round_with_avx2)
__attribute__((target("avx512f"))) DEFINE_ROUNDING(round_with_avx512)
#endif

static int round_tiles(const struct matrix *source, const struct matrix *target) {
#if defined(__x86_64__) && defined(__GNUC__)
    if (__builtin_cpu_supports("avx512f")) return round_with_avx512(source, target);
    if (__builtin_cpu_supports("avx2")) return round_with_avx2(source, target);
#endif
    return round_portably(source, target);
}

PyObject *wc_int4_tiles(PyObject *self, PyObject *args) {
    struct matrix source, target;
    int found = 0;
    if (!PyArg_ParseTuple(args, "O&O&", readable, &source, writable, &target)) return NULL;
    int valid = source.size == sizeof(float) && target.size == 1 && source.rows == target.rows * ROWS &&
                source.columns % GROUP == 0 && target.columns == source.columns / GROUP * BLOCK_BYTES;
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        found = round_tiles(&source, &target);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&source.buffer);
    PyBuffer_Release(&target.buffer);
    return valid ? PyBool_FromLong(found) : PyErr_Format(PyExc_ValueError, "shapes or formats do not match");
}
