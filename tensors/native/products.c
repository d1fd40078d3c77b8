/* Matrix products of bf16 values, summed in fp32, with AVX-512's instruction for them. numpy's BLAS has none. */
#include "matrix.h"

#include <stdint.h>

#if defined(__x86_64__) && !defined(_WIN32) && (defined(__clang__) ? __clang_major__ >= 16 : __GNUC__ >= 11)
#include <immintrin.h>

#define KERNEL __attribute__((target("avx512f,avx512bf16")))

/* A tile of sums fills 24 of the 32 registers. PAIRS of a panel's rows stay in the second-level cache. */
enum { LANES = 16, VECTORS = 4, PANEL = LANES * VECTORS, ROWS = 6, PAIRS = 512 };

KERNEL static inline __attribute__((always_inline)) void add_tile(float *const *out, size_t rows, size_t columns,
                                                                  const uint32_t *const *left, const uint32_t *panel,
                                                                  size_t pairs, const int vectors) {
    __m512 sums[ROWS][VECTORS] = {{{0}}};
    for (size_t pair = 0; pair < pairs; pair++) {
        __m512i right[VECTORS];
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) right[v] = _mm512_loadu_si512(panel + pair * PANEL + v * LANES);
#pragma GCC unroll 6
        for (int row = 0; row < ROWS; row++) {
            __m512i both = _mm512_set1_epi32((int)left[row][pair]);
#pragma GCC unroll 4
            for (int v = 0; v < vectors; v++)
                sums[row][v] = _mm512_dpbf16_ps(sums[row][v], (__m512bh)both, (__m512bh)right[v]);
        }
    }
#pragma GCC unroll 6
    for (size_t row = 0; row < ROWS; row++)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) {
            size_t width = columns - v * LANES;
            __mmask16 mask = row >= rows ? 0 : width >= LANES ? 0xffff : (1u << width) - 1;
            float *at = out[row] + v * LANES;
            _mm512_mask_storeu_ps(at, mask, _mm512_add_ps(_mm512_maskz_loadu_ps(mask, at), sums[row][v]));
        }
}

KERNEL static void add_product(const struct matrix *out, const struct matrix *left, const uint32_t *panels) {
    for (size_t first = 0; first < left->columns; first += PAIRS)
        for (size_t column = 0; column < out->columns; column += PANEL)
            for (size_t top = 0; top < out->rows; top += ROWS) {
                size_t pairs = Py_MIN(PAIRS, left->columns - first), rows = Py_MIN(ROWS, out->rows - top);
                size_t columns = Py_MIN(PANEL, out->columns - column);
                const uint32_t *panel = panels + column * left->columns + first * PANEL, *from[ROWS];
                float *to[ROWS];
                for (size_t row = 0; row < ROWS; row++) { /* Past the end, the last row is computed again. */
                    size_t at = top + Py_MIN(row, rows - 1);
                    from[row] = (const uint32_t *)(left->data + at * left->stride) + first;
                    to[row] = (float *)(out->data + at * out->stride) + column;
                }
                if (columns > 3 * LANES) add_tile(to, rows, columns, from, panel, pairs, 4);
                else if (columns > 2 * LANES) add_tile(to, rows, columns, from, panel, pairs, 3);
                else if (columns > LANES) add_tile(to, rows, columns, from, panel, pairs, 2);
                else add_tile(to, rows, columns, from, panel, pairs, 1);
            }
}

static PyObject *add_bf16_product(PyObject *self, PyObject *args) {
    struct matrix out, left, panels; /* An item of `left` or `panels` is a pair of values. */
    if (!PyArg_ParseTuple(args, "O&O&O&", writable, &out, readable, &left, readable, &panels)) return NULL;
    int valid = out.size == 4 && left.size == 4 && panels.size == 4 && out.rows == left.rows &&
                panels.columns == PANEL && is_dense(&panels) &&
                panels.rows >= (out.columns + PANEL - 1) / PANEL * left.columns;
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        add_product(&out, &left, (const uint32_t *)panels.data);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&out.buffer);
    PyBuffer_Release(&left.buffer);
    PyBuffer_Release(&panels.buffer);
    return valid ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "shapes or formats do not match");
}

static PyMethodDef methods[] = {
    {"add_bf16_product", add_bf16_product, METH_VARARGS, "add_bf16_product(out, left, panels)"},
    {NULL, NULL, 0, NULL},
};

int wc_add_product_methods(PyObject *module) {
    return __builtin_cpu_supports("avx512bf16") ? PyModule_AddFunctions(module, methods) : 0;
}
#else
int wc_add_product_methods(PyObject *module) { return 0; }
#endif
