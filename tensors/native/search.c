#include "search.h"

#ifdef __GNUC__
#include <stdint.h>
#include <stdlib.h>

enum { NO_OFFSET, MINIMUM, ZERO_POINT };
#define MOST_GROWTH 0.25f
enum { TABLE = 16, MOST_LANES = 16 };

struct numbers {
    float precision, least_step, low, high;
};

struct job {
    struct matrix weights, importance, feedback, trials, table, units, levels, found;
    struct numbers codes, scales, offsets;
    int offset_kind, is_signed, refits, polishes;
};

static inline float *row_of(const struct matrix *matrix, size_t row) {
    return (float *)(matrix->data + row * matrix->stride);
}

#define INLINE TARGET static inline __attribute__((always_inline))

#define LANES 4
#define TARGET
#define NAMED(name) name##_portable
#include "search_lanes.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define TARGET __attribute__((target("avx2")))
#define NAMED(name) name##_avx2
#define X86(name) _mm256_##name##_ps
#include "search_lanes.h"

#define LANES 16
#define TARGET __attribute__((target("avx512f")))
#define NAMED(name) name##_avx512
#define X86(name) _mm512_##name##_ps
#include "search_lanes.h"
#endif

static void run(const struct job *job, int lanes, void *memory) {
#ifdef __x86_64__
    if (lanes >= 16 && __builtin_cpu_supports("avx512f")) return search_avx512(job, memory);
    if (lanes >= 8 && __builtin_cpu_supports("avx2")) return search_avx2(job, memory);
#endif
    search_portable(job, memory);
}

static int has_shape(const struct matrix *matrix, size_t rows, size_t columns) {
    return matrix->size == sizeof(float) && matrix->rows == rows && matrix->columns == columns;
}

static int is_valid(const struct job *job) {
    size_t count = job->weights.rows, size = job->weights.columns;
    return has_shape(&job->weights, count, size) && has_shape(&job->levels, count, size) && size &&
           has_shape(&job->importance, job->importance.rows, size) && job->importance.rows &&
           has_shape(&job->feedback, job->feedback.rows ? size : 0, size) &&
           has_shape(&job->trials, job->trials.rows, 2) && job->trials.rows &&
           has_shape(&job->table, !!job->table.rows, TABLE) && has_shape(&job->units, 2, count) &&
           has_shape(&job->found, 2, count);
}

#define FIELDS(numbers) &(numbers).precision, &(numbers).least_step, &(numbers).low, &(numbers).high

PyObject *wc_search(PyObject *self, PyObject *args) {
    struct job job;
    int lanes;
    if (!PyArg_ParseTuple(args, "iO&O&O&O&O&O&O&O&(ffff)(ffff)(ffff)ippi", &lanes, readable, &job.weights, readable,
                          &job.importance, readable, &job.feedback, readable, &job.trials, readable, &job.table,
                          readable, &job.units, writable, &job.levels, writable, &job.found, FIELDS(job.codes),
                          FIELDS(job.scales), FIELDS(job.offsets), &job.offset_kind, &job.is_signed, &job.refits,
                          &job.polishes))
        return NULL;
    int valid = is_valid(&job);
    size_t vector_bytes = MOST_LANES * sizeof(float);
    char *memory = valid ? malloc((4 * job.weights.columns + 1) * vector_bytes) : NULL;
    if (memory) {
        Py_BEGIN_ALLOW_THREADS
        run(&job, lanes, memory + (-(uintptr_t)memory & (vector_bytes - 1)));
        Py_END_ALLOW_THREADS
    }
    struct matrix *held[] = {&job.weights, &job.importance, &job.feedback, &job.trials,
                             &job.table,   &job.units,      &job.levels,   &job.found};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) PyBuffer_Release(&held[i]->buffer);
    if (!valid) return PyErr_Format(PyExc_ValueError, "shapes or formats do not match");
    if (!memory) return PyErr_NoMemory();
    free(memory);
    Py_RETURN_NONE;
}
#endif
