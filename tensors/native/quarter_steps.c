/* Each loop over `r` runs across the 16 rows of a tile, and becomes vector code. No sum is ever reordered. */
#include "quarter_steps.h"

#include "transpose.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

enum { ROWS = 16, GROUP = 32 };
enum { SCALES_TRIED = 6, SCALE_SHIFT = 18, LEAST_SCALE = (127 - 26) << 5, MOST_SCALE = LEAST_SCALE + 1023 };

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define KEEP_LOOP _Pragma("GCC unroll 1")
#else
#define INLINE static inline
#define KEEP_LOOP
#endif
#define EACH_ROW KEEP_LOOP for (int r = 0; r < ROWS; r++)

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

/* Returns whether every row found a scale. `has_rint` says that the processor rounds a vector in one instruction. */
INLINE int search(float x[GROUP][ROWS], int32_t *best_index, float *best_zero, int has_rint) {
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
                float steps = x[c][r] * inverse[r];
                for (int quarter = 0; quarter < 4; quarter++) {
                    float code = quarter ? steps + quarter / 4.f : steps;
                    float miss = code - (has_rint ? rintf(code) : nearest(code));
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

struct dense { /* Contiguous matrices of `rows` by `groups` groups. */
    const float *weights;
    uint8_t *codes;
    float *scales, *zeros;
    size_t rows, groups;
};

INLINE int round_block(const struct dense *m, size_t first, int has_rint) {
    float x[GROUP][ROWS], zero[ROWS], inverse[ROWS];
    int32_t index[ROWS];
    uint32_t words[GROUP / 4][ROWS] = {{0}}; /* The codes of four columns, the first in the lowest byte. */
    size_t stride = m->groups * GROUP;
    wc_transpose((const char *)(m->weights + first * GROUP), 4 * stride, (char *)x, sizeof *x, ROWS, GROUP, 4);
    if (!search(x, index, zero, has_rint)) return 0;
    EACH_ROW inverse[r] = 1 / scale_of(index[r]);
    for (int c = 0; c < GROUP; c++) {
        EACH_ROW {
            int32_t code = (int32_t)nearest(x[c][r] * inverse[r] + zero[r]);
            words[c / 4][r] |= (uint32_t)(code < 0 ? 0 : code > 15 ? 15 : code) << c % 4 * 8;
        }
    }
    wc_transpose((const char *)words, sizeof *words, (char *)m->codes + first * GROUP, stride, GROUP / 4, ROWS, 4);
    EACH_ROW m->scales[first + r * m->groups] = scale_of(index[r]), m->zeros[first + r * m->groups] = zero[r];
    return 1;
}

#define DEFINE_ROUNDING(name, has_rint)                                                                            \
    static int name(const struct dense *m) {                                                                       \
        int found = 1;                                                                                             \
        for (size_t row = 0; row < m->rows; row += ROWS)                                                           \
            for (size_t group = 0; group < m->groups; group++)                                                     \
                found &= round_block(m, row * m->groups + group, has_rint);                                        \
        return found;                                                                                              \
    }

DEFINE_ROUNDING(round_portably, 0)
#if defined(__x86_64__) && defined(__GNUC__)
__attribute__((target("avx2"))) DEFINE_ROUNDING(round_with_avx2, 1)
__attribute__((target("avx512f"))) DEFINE_ROUNDING(round_with_avx512, 1)
#endif

static int round_all(const struct dense *m) {
#if defined(__x86_64__) && defined(__GNUC__)
    if (__builtin_cpu_supports("avx512f")) return round_with_avx512(m);
    if (__builtin_cpu_supports("avx2")) return round_with_avx2(m);
#endif
    return round_portably(m);
}

PyObject *wc_quarter_steps(PyObject *self, PyObject *args) {
    struct matrix all[4], *weights = all, *codes = all + 1, *scales = all + 2, *zeros = all + 3;
    if (!PyArg_ParseTuple(args, "O&O&O&O&", readable, weights, writable, codes, writable, scales, writable, zeros))
        return NULL;
    size_t rows = scales->rows, groups = scales->columns, widths[] = {4 * GROUP, GROUP, 4, 4};
    int found = 0, valid = rows % ROWS == 0;
    for (int i = 0; i < 4; i++) valid &= is_dense(all + i) && all[i].rows == rows && all[i].stride == groups * widths[i];
    struct dense m = {weights->buffer.buf, codes->buffer.buf, scales->buffer.buf, zeros->buffer.buf, rows, groups};
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        found = round_all(&m);
        Py_END_ALLOW_THREADS
    }
    for (int i = 0; i < 4; i++) PyBuffer_Release(&all[i].buffer);
    return valid ? PyBool_FromLong(found) : PyErr_Format(PyExc_ValueError, "shapes or formats do not match");
}
