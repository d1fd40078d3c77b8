/* The Python face of blocks.c. Both functions take dense matrices, and run without the GIL. */
#include "matrix.h"

#include "blocks.h"

static const struct wc_path *path_at(Py_ssize_t index) {
    const struct wc_path *const *path = wc_paths();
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

static PyObject *encode_blocks(PyObject *self, PyObject *args) {
    struct matrix blocks, values;
    Py_ssize_t index, count = -1;
    const char *name;
    int format, overflows = 0;
    if (!PyArg_ParseTuple(args, "nsO&iO&", &index, &name, readable, &values, &format, writable, &blocks)) return NULL;
    const struct wc_path *path = path_at(index);
    const struct wc_block_type *type = path ? wc_block_type(path, name) : NULL;
    if (type && type->encode && 0 <= format && format < WC_FORMATS)
        count = count_blocks(type, &blocks, &values, wc_format_size[format]);
    else
        PyErr_SetString(PyExc_ValueError, "no such encoder");
    if (count > 0) {
        Py_BEGIN_ALLOW_THREADS
        overflows = wc_encode_blocks(path, type, values.data, format, count, (uint8_t *)blocks.data);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&blocks.buffer);
    PyBuffer_Release(&values.buffer);
    return count < 0 ? NULL : PyBool_FromLong(!overflows);
}

PyMethodDef wc_block_methods[] = {
    {"decode_blocks", decode_blocks, METH_VARARGS, "decode_blocks(path, type, blocks, values) -> whether it knows the type"},
    {"encode_blocks", encode_blocks, METH_VARARGS, "encode_blocks(path, type, values, format, blocks) -> whether it fits"},
    {NULL, NULL, 0, NULL},
};
