/* The Python face of blocks.c. All functions take dense matrices, and run without the GIL. */
#include "matrix.h"

#include "blocks.h"

static const struct wc_path *path_at(Py_ssize_t index) {
    static const struct wc_path *const *paths; /* Asking the processor is slow in a virtual machine. */
    if (!paths) paths = wc_paths();
    const struct wc_path *const *path = paths;
    while (*path && index--) path++;
    return *path;
}

static int is_whole(const struct matrix *matrix) { return matrix->rows < 2 || is_dense(matrix); }

/* How many blocks both matrices hold, or -1 with an exception set. */
static Py_ssize_t count_blocks(const struct wc_block_type *type, const struct matrix *blocks,
                               const struct matrix *values, size_t value_size) {
    size_t count = blocks->rows * blocks->columns / type->bytes;
    if (is_whole(blocks) && is_whole(values) && blocks->size == 1 && values->size == value_size &&
        count * type->bytes == blocks->rows * blocks->columns && count * type->values == values->rows * values->columns)
        return (Py_ssize_t)count;
    PyErr_SetString(PyExc_ValueError, "shapes or formats do not match");
    return -1;
}

static PyObject *decode_blocks(PyObject *self, PyObject *args) {
    struct matrix blocks, values;
    Py_ssize_t index;
    const char *name;
    if (!PyArg_ParseTuple(args, "nsO&O&", &index, &name, readable, &blocks, writable, &values)) return NULL;
    const struct wc_block_type *type = path_at(index) ? wc_block_type(path_at(index), name) : NULL;
    Py_ssize_t count = type ? count_blocks(type, &blocks, &values, sizeof(float)) : 0;
    if (count > 0) {
        Py_BEGIN_ALLOW_THREADS
        type->decode((const uint8_t *)blocks.data, count, (float *)values.data);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&blocks.buffer);
    PyBuffer_Release(&values.buffer);
    return count < 0 ? NULL : PyBool_FromLong(type != NULL);
}

static PyObject *released(int valid, PyObject *result, struct matrix *a, struct matrix *b, struct matrix *c) {
    PyBuffer_Release(&a->buffer);
    PyBuffer_Release(&b->buffer);
    PyBuffer_Release(&c->buffer);
    return valid ? Py_NewRef(result) : PyErr_Format(PyExc_ValueError, "shapes or formats do not match");
}

static PyObject *ggml_nearest(PyObject *self, PyObject *args) {
    struct matrix values, codes, scales;
    Py_ssize_t index;
    int format, bits, overflows = 0;
    if (!PyArg_ParseTuple(args, "nO&iiO&O&", &index, readable, &values, &format, &bits, writable, &codes, writable,
                          &scales))
        return NULL;
    size_t count = scales.rows * scales.columns;
    int valid = path_at(index) && 0 <= format && format < WC_FORMATS && values.size == wc_format_size[format] &&
                is_whole(&values) && is_whole(&codes) && is_whole(&scales) && scales.size == 2 &&
                values.rows * values.columns == 32 * count && codes.rows * codes.columns == 32 * count;
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        overflows = wc_ggml_nearest(path_at(index), values.data, format, count, bits, (int8_t *)codes.data, scales.data);
        Py_END_ALLOW_THREADS
    }
    return released(valid, overflows ? Py_False : Py_True, &values, &codes, &scales);
}

static PyObject *move_bits(PyObject *self, PyObject *args) {
    enum { ROWS_IN_CACHE = 64 };
    struct matrix source, target, moves;
    if (!PyArg_ParseTuple(args, "O&O&O&", readable, &source, writable, &target, readable, &moves)) return NULL;
    const struct wc_move *move = (const struct wc_move *)moves.data;
    int valid = source.rows == target.rows && is_whole(&moves) && moves.columns * moves.size == sizeof *move;
    for (size_t at = 0; valid && at < moves.rows; at++)
        valid = (size_t)move[at].first + move[at].count <= source.columns &&
                (size_t)move[at].start + move[at].count <= target.columns;
    Py_BEGIN_ALLOW_THREADS
    for (size_t row = 0; valid && row < source.rows; row += ROWS_IN_CACHE)
        for (size_t at = 0, left = source.rows - row; at < moves.rows; at++)
            wc_move_bits(move + at, (const uint8_t *)source.data + row * source.stride, source.stride,
                         (uint8_t *)target.data + row * target.stride, target.stride,
                         left < ROWS_IN_CACHE ? left : ROWS_IN_CACHE);
    Py_END_ALLOW_THREADS
    return released(valid, Py_None, &source, &target, &moves);
}

/* Each WORD of `count` bytes becomes two: its low nibbles, then its high ones. */
#define SPLIT(WORD)                                                                                                    \
    for (size_t at = 0; at < count; at += sizeof(WORD)) {                                                              \
        WORD word;                                                                                                     \
        memcpy(&word, source + at, sizeof word);                                                                       \
        const WORD low = word & (WORD)0x0f0f0f0f, high = word >> 4 & (WORD)0x0f0f0f0f;                                 \
        memcpy(target + 2 * at, &low, sizeof low);                                                                     \
        memcpy(target + 2 * at + sizeof low, &high, sizeof high);                                                      \
    }

static void split(const char *__restrict source, char *__restrict target, size_t count, int run) {
    if (run == 1) SPLIT(uint8_t)
    if (run == 4) SPLIT(uint32_t)
}

static PyObject *split_nibbles(PyObject *self, PyObject *args) {
    struct matrix source, target;
    int run;
    if (!PyArg_ParseTuple(args, "O&O&i", readable, &source, writable, &target, &run)) return NULL;
    size_t count = source.rows * source.columns;
    int valid = (run == 1 || run == 4) && count % run == 0 && is_whole(&source) && is_whole(&target) &&
                target.rows * target.columns == 2 * count;
    Py_BEGIN_ALLOW_THREADS
    if (valid) split(source.data, target.data, count, run);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&source.buffer);
    PyBuffer_Release(&target.buffer);
    return valid ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "shapes or formats do not match");
}

PyMethodDef wc_block_methods[] = {
    {"split_nibbles", split_nibbles, METH_VARARGS, "split_nibbles(source, target, run)"},
    {"decode_blocks", decode_blocks, METH_VARARGS, "decode_blocks(path, type, blocks, values) -> whether it knows the type"},
    {"ggml_nearest", ggml_nearest, METH_VARARGS, "ggml_nearest(path, values, format, bits, codes, scales) -> whether it fits"},
    {"move_bits", move_bits, METH_VARARGS, "move_bits(source, target, moves)"},
    {NULL, NULL, 0, NULL},
};
