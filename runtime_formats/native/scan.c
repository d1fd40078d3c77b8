/* Walks over JSON and pickles without building anything, so that a limit is found before parsing pays for it.
 * runtime_formats/scan.py says what the functions return. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

enum { MOST_LEVELS = 256 };
enum { STOP = 0x10, LINES = 0x20, PREFIXED = 0x40, NUMBER = 0x0f }; /* How scan.py describes an opcode's argument. */

static PyObject *json_levels(PyObject *self, PyObject *args) {
    const char *at;
    Py_ssize_t size, most_levels, most_values, counts[MOST_LEVELS + 1] = {0}, level = 0, levels = 0, values = 0;
    if (!PyArg_ParseTuple(args, "y#nn", &at, &size, &most_levels, &most_values)) return NULL;
    if (most_levels >= MOST_LEVELS) return PyErr_Format(PyExc_ValueError, "too many levels");
    for (const char *end = at + size; at < end && levels <= most_levels && values <= most_values; at++) {
        if (*at == '"') {
            for (at++; at < end && *at != '"'; at++) at += *at == '\\' && at + 1 < end;
            if (at == end) break;
        } else if (*at == '[' || *at == '{' || *at == ',') {
            level += *at != ',';
            levels = level > levels ? level : levels;
            counts[level]++, values++;
        } else if (*at == ']' || *at == '}') {
            level -= level > 0;
        }
    }
    PyObject *result = PyList_New(levels + 1);
    for (Py_ssize_t i = 0; result && i <= levels; i++) {
        PyObject *count = PyLong_FromSsize_t(counts[i]);
        if (!count || PyList_SetItem(result, i, count) < 0) Py_CLEAR(result);
    }
    return result;
}

static PyObject *pickle_steps(PyObject *self, PyObject *args) {
    const unsigned char *data, *arguments;
    Py_ssize_t size, opcodes, steps = 0, done = 0;
    if (!PyArg_ParseTuple(args, "y#y#", &data, &size, &arguments, &opcodes)) return NULL;
    if (opcodes != 256) return PyErr_Format(PyExc_ValueError, "expected 256 opcodes");
    while (done < size) {
        int kind = arguments[data[done]], number = kind & NUMBER;
        Py_ssize_t at = done + 1;
        uint64_t length = 0;
        if (kind & STOP) return Py_BuildValue("nn", steps + 1, (Py_ssize_t)0);
        if (kind & LINES) {
            while (number && at < size) number -= data[at++] == '\n';
            if (number) break;
        } else {
            if (number > size - at) break;
            for (int i = 0; kind & PREFIXED && i < number; i++) length |= (uint64_t)data[at + i] << 8 * i;
            if (length >> 30) return Py_BuildValue("nn", steps + 1, (Py_ssize_t)0);
            at += number;
        }
        done = at + (Py_ssize_t)length, steps++;
    }
    return Py_BuildValue("nn", steps, done);
}

static PyMethodDef methods[] = {
    {"json_levels", json_levels, METH_VARARGS, "json_levels(text, most_levels, most_values) -> values at each level"},
    {"pickle_steps", pickle_steps, METH_VARARGS, "pickle_steps(data, arguments) -> (steps, bytes to go on by, or 0)"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_scan", NULL, -1, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__scan(void) { return PyModule_Create(&definition); }
