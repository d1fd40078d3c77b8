/* What `row_errors` in quantization/row_errors.py computes, in one pass. That file explains every term. */
#include "matrix.h"

#include <stdint.h>

#ifdef __has_builtin
#if __has_builtin(__builtin_shufflevector)
#define HAS_VECTORS
#endif
#endif

#ifdef HAS_VECTORS
enum { LANES = 8, FIELDS = 5 };
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t words __attribute__((vector_size(4 * LANES)));

struct job {
    struct matrix stored, source, scales, clipped, found;
    Py_ssize_t group;
    float least_step, precision, steps, share, lost, clipped_share, span;
    int has_offset;
};

#define ROW(matrix, row) ((float *)((matrix).data + (row) * (matrix).stride))
#define ALL(value) ((floats){0} + (value))
#define MASKED(values, mask) ((floats)((words)(values) & (mask)))
#define MIX __builtin_shufflevector
#define EITHER(a, b, comparison)                                                                                     \
    ({                                                                                                               \
        floats first = (a), second = (b);                                                                            \
        words is_first = first comparison second;                                                                    \
        (floats)(((words)first & is_first) | ((words)second & ~is_first));                                           \
    })

static inline float larger(float a, float b) { return a > b ? a : b; }

#define DEFINE_ROW(name, TARGET, LARGER, SMALLER)                                                                    \
    TARGET static void name(const struct job *job, size_t row) {                                                     \
        const floats *stored = (floats *)ROW(job->stored, row), *source = (floats *)ROW(job->source, row);           \
        const float *scales = ROW(job->scales, row), clipped = *ROW(job->clipped, row);                              \
        const float per_span = job->span ? 1 / job->span : 0;                                                        \
        const size_t count = job->stored.columns / LANES, run = (size_t)job->group / LANES;                          \
        floats excess = {0}, error = {0}, unclipped_error = {0}, nearest = {0}, norm = {0};                          \
        for (size_t start = 0; start < count; start += run) {                                                        \
            const size_t end = start + run < count ? start + run : count;                                            \
            floats a = stored[start], b = a, c = source[start], d = c;                                               \
            for (size_t i = start + 1; i < end; i++) {                                                               \
                a = LARGER(a, stored[i]), b = SMALLER(b, stored[i]);                                                 \
                c = LARGER(c, source[i]), d = SMALLER(d, source[i]);                                                 \
            }                                                                                                        \
            /* Fold the four vectors side by side, into the highest and the negated lowest of both groups. */        \
            a = LARGER(MIX(a, -b, 0, 8, 1, 9, 4, 12, 5, 13), MIX(a, -b, 2, 10, 3, 11, 6, 14, 7, 15));                \
            c = LARGER(MIX(c, -d, 0, 8, 1, 9, 4, 12, 5, 13), MIX(c, -d, 2, 10, 3, 11, 6, 14, 7, 15));                \
            a = LARGER(MIX(a, c, 0, 1, 8, 9, 4, 5, 12, 13), MIX(a, c, 2, 3, 10, 11, 6, 7, 14, 15));                  \
            a = LARGER(a, MIX(a, a, 4, 5, 6, 7, 0, 1, 2, 3));                                                        \
            const float high = a[0], low = -a[1], peak = larger(a[2], a[3]), scale = *scales++;                      \
            const float extent = job->has_offset ? larger(a[2], 0) + larger(a[3], 0) : 2 * peak;                     \
            const floats nearest_step = ALL((per_span ? extent * per_span : scale) * job->least_step);               \
            const floats most_clipped = ALL(peak * job->clipped_share + clipped);                                    \
            const float per_scale = job->precision ? 1 / larger(scale, 0x1p-100f) : 0;                               \
            for (size_t i = start; i < end; i++) {                                                                   \
                const floats size = MASKED(source[i], INT32_MAX), moved = MASKED(stored[i] - source[i], INT32_MAX);  \
                floats gap = ALL(job->least_step), step = nearest_step;                                              \
                if (job->precision) {                                                                                \
                    gap = LARGER(MASKED(size * per_scale, 0x7F800000) * job->precision, gap);                        \
                    step = LARGER(size * (job->precision * 0.72f), step);                                            \
                }                                                                                                    \
                const floats beyond = LARGER(LARGER(source[i] - high, low - source[i]), ALL(0));                     \
                const floats rounded = gap * (scale * job->steps) + size * job->share + job->lost;                   \
                const floats unclipped = moved - SMALLER(beyond, most_clipped);                                      \
                excess = LARGER(excess, unclipped - rounded);                                                        \
                unclipped_error += unclipped * unclipped;                                                            \
                error += moved * moved;                                                                              \
                nearest += step * step;                                                                              \
                norm += size * size;                                                                                 \
            }                                                                                                        \
        }                                                                                                            \
        float found[FIELDS] = {0};                                                                                   \
        for (int lane = 0; lane < LANES; lane++) {                                                                   \
            found[0] = larger(found[0], excess[lane]);                                                               \
            found[1] += error[lane], found[2] += unclipped_error[lane];                                              \
            found[3] += nearest[lane] / 12, found[4] += norm[lane];                                                  \
        }                                                                                                            \
        for (int field = 0; field < FIELDS; field++) ROW(job->found, field)[row] = found[field];                     \
    }

typedef void row_kernel(const struct job *job, size_t row);
#define PORTABLE_LARGER(a, b) EITHER(a, b, >)
#define PORTABLE_SMALLER(a, b) EITHER(a, b, <)
DEFINE_ROW(row_portable, , PORTABLE_LARGER, PORTABLE_SMALLER)

#ifdef __x86_64__
#include <immintrin.h>
DEFINE_ROW(row_avx2, __attribute__((target("avx2"))), _mm256_max_ps, _mm256_min_ps)
static row_kernel *fastest(void) { return __builtin_cpu_supports("avx2") ? row_avx2 : row_portable; }
#else
static row_kernel *fastest(void) { return row_portable; }
#endif

static int has_shape(const struct matrix *matrix, size_t rows, size_t columns) {
    return matrix->size == sizeof(float) && matrix->rows == rows && matrix->columns == columns;
}

static PyObject *row_errors(PyObject *self, PyObject *args) {
    struct job job;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&n(fffffffp)", readable, &job.stored, readable, &job.source, readable,
                          &job.scales, readable, &job.clipped, writable, &job.found, &job.group, &job.least_step,
                          &job.precision, &job.steps, &job.share, &job.lost, &job.clipped_share, &job.span,
                          &job.has_offset))
        return NULL;
    size_t rows = job.stored.rows, columns = job.stored.columns;
    int valid = job.group > 0 && job.group % LANES == 0 && columns % LANES == 0 &&
                has_shape(&job.stored, rows, columns) && has_shape(&job.source, rows, columns) &&
                has_shape(&job.scales, rows, (columns + job.group - 1) / job.group) &&
                has_shape(&job.clipped, rows, 1) && has_shape(&job.found, FIELDS, rows);
    row_kernel *kernel = fastest();
    Py_BEGIN_ALLOW_THREADS
    for (size_t row = 0; valid && row < rows; row++) kernel(&job, row);
    Py_END_ALLOW_THREADS
    struct matrix *all[] = {&job.stored, &job.source, &job.scales, &job.clipped, &job.found};
    for (size_t at = 0; at < sizeof all / sizeof *all; at++) PyBuffer_Release(&all[at]->buffer);
    return valid ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "shapes or formats do not match");
}
#endif

PyMethodDef wc_row_error_methods[] = {
#ifdef HAS_VECTORS
    {"row_errors", row_errors, METH_VARARGS, "row_errors(stored, source, scales, clipped, found, group, tolerance)"},
#endif
    {NULL, NULL, 0, NULL},
};
