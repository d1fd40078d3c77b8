/* A numpy matrix as the kernels see it: rows that are contiguous, at any distance from each other. */
#ifndef WEIGHTCAST_MATRIX_H
#define WEIGHTCAST_MATRIX_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

struct matrix {
    Py_buffer buffer;
    char *data;
    size_t rows, columns, size, stride; /* size and stride are in bytes */
};

static inline int matrix_from(PyObject *object, struct matrix *matrix, int flags) {
    Py_buffer *buffer = &matrix->buffer;
    if (object == NULL) { /* Argument parsing failed later on, and asks for a clean-up. */
        PyBuffer_Release(buffer);
        return 0;
    }
    if (PyObject_GetBuffer(object, buffer, PyBUF_STRIDES | flags) < 0) return 0;
    if (buffer->ndim != 2 || (buffer->shape[0] > 1 && buffer->strides[0] < 0) ||
        (buffer->shape[1] > 1 && buffer->strides[1] != buffer->itemsize)) {
        PyBuffer_Release(buffer);
        PyErr_SetString(PyExc_ValueError, "expected a matrix with contiguous rows");
        return 0;
    }
    matrix->data = buffer->buf;
    matrix->rows = (size_t)buffer->shape[0];
    matrix->columns = (size_t)buffer->shape[1];
    matrix->size = (size_t)buffer->itemsize;
    matrix->stride = (size_t)buffer->strides[0];
    return Py_CLEANUP_SUPPORTED;
}

/* Converters for the "O&" format of PyArg_ParseTuple. The caller releases `buffer`. */
static inline int readable(PyObject *object, void *matrix) { return matrix_from(object, matrix, 0); }
static inline int writable(PyObject *object, void *matrix) { return matrix_from(object, matrix, PyBUF_WRITABLE); }

static inline int is_dense(const struct matrix *matrix) { return matrix->stride == matrix->columns * matrix->size; }

#endif
