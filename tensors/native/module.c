/* The Python face of the kernels. Every function runs without the GIL. */
#include "matrix.h"

#include "cast.h"
#include "lowrank.h"
#include "quantize.h"
#include "quarter_steps.h"
#include "search.h"
#include "transpose.h"

#ifndef _WIN32
#include <errno.h>
#include <unistd.h>
#endif

static const struct wc_path *const *paths;
static Py_ssize_t path_count;

static int fits(Py_ssize_t path, int format, const struct matrix *matrix) {
    return 0 <= path && path < path_count && 0 <= format && format < WC_FORMATS &&
           wc_format_size[format] == matrix->size;
}

static PyObject *mismatch(void) { return PyErr_Format(PyExc_ValueError, "shapes or formats do not match"); }

static PyObject *convert(PyObject *self, PyObject *args) {
    struct matrix source, target;
    Py_ssize_t path;
    int from, to, not_finite = 0;
    if (!PyArg_ParseTuple(args, "nO&iO&i", &path, readable, &source, &from, writable, &target, &to)) return NULL;
    int valid = fits(path, from, &source) && fits(path, to, &target) && source.rows == target.rows &&
                source.columns == target.columns;
    if (valid) {
        int dense = is_dense(&source) && is_dense(&target);
        size_t rows = dense ? 1 : source.rows, count = dense ? source.rows * source.columns : source.columns;
        Py_BEGIN_ALLOW_THREADS
        for (size_t row = 0; row < rows; row++)
            not_finite |= wc_convert(paths[path], source.data + row * source.stride, from,
                                     target.data + row * target.stride, to, count);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&source.buffer);
    PyBuffer_Release(&target.buffer);
    return valid ? PyBool_FromLong(!not_finite) : mismatch();
}

static PyObject *is_finite(PyObject *self, PyObject *args) {
    struct matrix values;
    Py_ssize_t path;
    int format, not_finite = 0;
    if (!PyArg_ParseTuple(args, "nO&i", &path, readable, &values, &format)) return NULL;
    int valid = fits(path, format, &values);
    if (valid) {
        size_t rows = is_dense(&values) ? 1 : values.rows;
        size_t count = is_dense(&values) ? values.rows * values.columns : values.columns;
        Py_BEGIN_ALLOW_THREADS
        for (size_t row = 0; row < rows; row++)
            not_finite |= paths[path]->not_finite[format](values.data + row * values.stride, count);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&values.buffer);
    return valid ? PyBool_FromLong(!not_finite) : mismatch();
}

static PyObject *transpose(PyObject *self, PyObject *args) {
    struct matrix source, target;
    if (!PyArg_ParseTuple(args, "O&O&", readable, &source, writable, &target)) return NULL;
    int valid = source.size == target.size && source.rows == target.columns && source.columns == target.rows;
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        wc_transpose(source.data, source.stride, target.data, target.stride, source.rows, source.columns, source.size);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&source.buffer);
    PyBuffer_Release(&target.buffer);
    return valid ? Py_NewRef(Py_None) : mismatch();
}

/* Whether `per_group` has one value for each `group` of columns of `source`. */
static int in_groups(const struct matrix *source, Py_ssize_t group, const struct matrix *per_group) {
    return group > 0 && source->size >= 2 && source->rows == per_group->rows &&
           (source->columns + (size_t)group - 1) / (size_t)group == per_group->columns;
}

static PyObject *peaks(PyObject *self, PyObject *args) {
    struct matrix source, target;
    Py_ssize_t path, group;
    int format;
    if (!PyArg_ParseTuple(args, "nO&inO&", &path, readable, &source, &format, &group, writable, &target)) return NULL;
    int valid = fits(path, format, &source) && fits(path, format, &target) && in_groups(&source, group, &target);
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        for (size_t row = 0; row < source.rows; row++)
            wc_peaks(paths[path], source.data + row * source.stride, format, source.columns, (size_t)group,
                     target.data + row * target.stride);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&source.buffer);
    PyBuffer_Release(&target.buffer);
    return valid ? Py_NewRef(Py_None) : mismatch();
}

static PyObject *quantize(PyObject *self, PyObject *args) {
    struct matrix source, scales, target;
    Py_ssize_t path, group;
    int format, fp8;
    if (!PyArg_ParseTuple(args, "nO&inO&O&p", &path, readable, &source, &format, &group, readable, &scales, writable,
                          &target, &fp8))
        return NULL;
    int valid = fits(path, format, &source) && fits(path, WC_F32, &scales) && in_groups(&source, group, &scales) &&
                target.size == 1 && source.rows == target.rows && source.columns == target.columns;
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        for (size_t row = 0; row < source.rows; row++)
            wc_quantize(paths[path], source.data + row * source.stride, format, source.columns, (size_t)group,
                        scales.data + row * scales.stride, target.data + row * target.stride, fp8);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&source.buffer);
    PyBuffer_Release(&scales.buffer);
    PyBuffer_Release(&target.buffer);
    return valid ? Py_NewRef(Py_None) : mismatch();
}

static PyObject *nvfp4(PyObject *self, PyObject *args) {
    struct matrix source, target;
    Py_ssize_t path;
    float global_scale;
    int format, wants_codes;
    if (!PyArg_ParseTuple(args, "nO&ifO&p", &path, readable, &source, &format, &global_scale, writable, &target,
                          &wants_codes))
        return NULL;
    int valid = fits(path, format, &source) && source.columns % 16 == 0 && target.size == 1 &&
                in_groups(&source, wants_codes ? 2 : 16, &target);
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        for (size_t row = 0; row < source.rows; row++)
            wc_nvfp4(paths[path], source.data + row * source.stride, format, source.columns, global_scale,
                     target.data + row * target.stride, wants_codes);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&source.buffer);
    PyBuffer_Release(&target.buffer);
    return valid ? Py_NewRef(Py_None) : mismatch();
}

static int is_floats(const struct matrix *matrix) { return matrix->size == 4 && (matrix->rows < 2 || is_dense(matrix)); }

static PyObject *add_product(PyObject *self, PyObject *args) {
    struct matrix out, left, right;
    int lanes;
    if (!PyArg_ParseTuple(args, "O&O&O&i", writable, &out, readable, &left, readable, &right, &lanes)) return NULL;
    int valid = is_floats(&out) && is_floats(&left) && is_floats(&right) && left.rows == out.rows &&
                left.columns == right.rows && right.columns == out.columns;
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        wc_add_product(out.buffer.buf, left.buffer.buf, right.buffer.buf, out.rows, out.columns, right.rows, lanes);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&out.buffer);
    PyBuffer_Release(&left.buffer);
    PyBuffer_Release(&right.buffer);
    return valid ? Py_NewRef(Py_None) : mismatch();
}

static int has_shape(const struct matrix *matrix, size_t rows, size_t columns, size_t size) {
    return matrix->rows == rows && matrix->columns == columns && matrix->size == size;
}

static PyObject *dequantize(PyObject *self, PyObject *args) {
    struct matrix codes, groups, levels, zeros, scales, target;
    Py_ssize_t path;
    int kind;
    if (!PyArg_ParseTuple(args, "niO&O&O&O&O&O&", &path, &kind, readable, &codes, readable, &groups, readable, &levels,
                          readable, &zeros, readable, &scales, writable, &target))
        return NULL;
    size_t rows = target.rows, columns = target.columns, count = 0;
    const int64_t *group_of = (const int64_t *)groups.data;
    struct wc_run *runs = PyMem_New(struct wc_run, columns);
    int valid = runs && fits(path, WC_F32, &target) && 0 <= kind && kind < WC_KINDS_OF_CODES &&
                has_shape(&codes, rows, columns, kind == WC_FLOATS ? 4 : 1) && has_shape(&groups, 1, columns, 8) &&
                has_shape(&levels, 1, 256, 4) && has_shape(&zeros, rows, scales.columns, 4) &&
                has_shape(&scales, rows, zeros.columns, 4);
    for (size_t end = 1; valid && end <= columns; end++) {
        if (end < columns && group_of[end] == group_of[end - 1]) continue;
        valid = (uint64_t)group_of[end - 1] < scales.columns;
        runs[count++] = (struct wc_run){(uint32_t)end, (uint32_t)group_of[end - 1]};
    }
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        for (size_t row = 0; row < rows; row++)
            wc_dequantize(paths[path], kind, codes.data + row * codes.stride, runs, count, (const float *)levels.data,
                          (const float *)(zeros.data + row * zeros.stride),
                          (const float *)(scales.data + row * scales.stride), target.data + row * target.stride);
        Py_END_ALLOW_THREADS
    }
    struct matrix *all[] = {&codes, &groups, &levels, &zeros, &scales, &target};
    for (int i = 0; i < 6; i++) PyBuffer_Release(&all[i]->buffer);
    PyMem_Free(runs);
    return valid ? Py_NewRef(Py_None) : mismatch();
}

#ifndef _WIN32
static PyObject *read_rows(PyObject *self, PyObject *args) {
    struct matrix target;
    int descriptor;
    long long offset, stride;
    if (!PyArg_ParseTuple(args, "iO&LL", &descriptor, writable, &target, &offset, &stride)) return NULL;
    size_t row = 0, length = target.columns * target.size;
    Py_BEGIN_ALLOW_THREADS
    while (row < target.rows &&
           pread(descriptor, target.data + row * target.stride, length, offset + row * stride) == (ssize_t)length)
        row++;
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&target.buffer);
    return PyLong_FromSize_t(row);
}
#endif

static PyMethodDef methods[] = {
    {"convert", convert, METH_VARARGS, "convert(path, source, from, target, to) -> whether all results are finite"},
    {"is_finite", is_finite, METH_VARARGS, "is_finite(path, values, format)"},
    {"transpose", transpose, METH_VARARGS, "transpose(source, target)"},
    {"peaks", peaks, METH_VARARGS, "peaks(path, source, format, group, target)"},
    {"quantize", quantize, METH_VARARGS, "quantize(path, source, format, group, scales, target, fp8)"},
    {"nvfp4", nvfp4, METH_VARARGS, "nvfp4(path, source, format, global_scale, target, wants_codes)"},
    {"dequantize", dequantize, METH_VARARGS, "dequantize(path, kind, codes, groups, levels, zeros, scales, target)"},
    {"add_product", add_product, METH_VARARGS, "add_product(out, left, right, lanes)"},
    {"quarter_steps", wc_quarter_steps, METH_VARARGS, "quarter_steps(weights, codes, scales, zeros) -> whether it could"},
#ifdef __GNUC__
    {"search", wc_search, METH_VARARGS, "search(lanes, ...), as quantization/algorithms/groups.py calls it"},
#endif
#ifndef _WIN32
    {"read_rows", read_rows, METH_VARARGS, "read_rows(descriptor, target, offset, stride) -> rows read whole"},
#endif
    {NULL, NULL, 0, NULL},
};

extern PyMethodDef wc_block_methods[]; /* blocks_module.c */
int wc_add_product_methods(PyObject *module); /* products.c */
extern PyMethodDef wc_row_error_methods[]; /* row_errors.c */

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, -1, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__kernels(void) {
    paths = wc_paths();
    for (path_count = 0; paths[path_count];) path_count++;
    PyObject *module = PyModule_Create(&definition), *names = PyTuple_New(path_count);
    for (Py_ssize_t i = 0; names && i < path_count; i++) PyTuple_SET_ITEM(names, i, PyUnicode_FromString(paths[i]->name));
    if (module && PyModule_AddObjectRef(module, "PATHS", names) < 0) Py_CLEAR(module);
    if (module && PyModule_AddFunctions(module, wc_block_methods) < 0) Py_CLEAR(module);
    if (module && wc_add_product_methods(module) < 0) Py_CLEAR(module);
    if (module && PyModule_AddFunctions(module, wc_row_error_methods) < 0) Py_CLEAR(module);
    Py_XDECREF(names);
    return module;
}
