/* Walks over JSON and pickles without building anything, so that a limit is found before parsing pays for it.
 * runtime_formats/scan.py says what the functions return. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

enum { MOST_LEVELS = 254 };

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

/* How scan.py describes an opcode: one byte for its argument and one for its effect, each with a NUMBER. */
enum { NUMBER = 0x0f, TO_MARK = NUMBER };
enum { LINES = 0x10, PREFIXED = 0x20 };
enum { DROP = 0x00, PUSH = 0x10, FILL = 0x20, MARK = 0x30, STOP = 0x40 };
enum { MARKED = MOST_LEVELS + 1 };

typedef struct {
    Py_ssize_t steps, size, depth, most_steps, most_size, most_depth;
    unsigned char *stack; /* For each item of the pickle's stack, how many levels it has; or MARKED. */
    Py_ssize_t items, marks;
    int ended;
} Walk;

static void apply(Walk *walk, int effect) {
    int action = effect & ~NUMBER, taken = effect & NUMBER, levels = 0;
    unsigned char *stack = walk->stack;
    for (int left = taken; left && walk->items && stack[walk->items - 1] != MARKED; left -= taken != TO_MARK) {
        int below = stack[--walk->items];
        levels = below >= levels ? below + 1 : levels;
    }
    if (taken == TO_MARK && walk->marks) walk->items--, walk->marks--;
    if (action == PUSH) stack[walk->items++] = (unsigned char)levels;
    if (action == MARK) stack[walk->items++] = MARKED, walk->marks++;
    if (action == FILL && walk->items) stack[walk->items - 1] = (unsigned char)Py_MAX(stack[walk->items - 1], levels);
    walk->depth = Py_MAX(walk->depth, Py_MAX(action == DROP ? 0 : levels, walk->marks));
    walk->ended = action == STOP;
}

static int goes_on(const Walk *walk) {
    return !walk->ended && walk->steps <= walk->most_steps && walk->size <= walk->most_size &&
           walk->depth <= walk->most_depth;
}

/* Takes the steps that start in `data`, up to one whose argument is cut off before its length is known. */
static void walk_chunk(Walk *walk, const unsigned char *data, Py_ssize_t size, const unsigned char *opcodes) {
    for (Py_ssize_t start = walk->size, at = 0; at < size && goes_on(walk); at = walk->size - start) {
        const unsigned char *opcode = opcodes + 2 * data[at++];
        int number = opcode[0] & NUMBER;
        uint64_t length = 0;
        if (opcode[0] & LINES) {
            while (number && at < size) number -= data[at++] == '\n';
        }
        if (number > size - at) return;
        for (int i = 0; opcode[0] & PREFIXED && i < number; i++) length |= (uint64_t)data[at + i] << 8 * i;
        walk->size = start + at + number + (Py_ssize_t)Py_MIN(length, (uint64_t)walk->most_size);
        walk->steps++;
        apply(walk, opcode[1]);
    }
}

static PyObject *pickle_extent(PyObject *self, PyObject *args) {
    PyObject *read_at;
    const unsigned char *opcodes;
    Py_ssize_t described;
    Walk walk = {0};
    if (!PyArg_ParseTuple(args, "Oy#nnn", &read_at, &opcodes, &described, &walk.most_steps, &walk.most_size,
                          &walk.most_depth))
        return NULL;
    if (described != 2 * 256 || walk.most_depth >= MOST_LEVELS) return PyErr_Format(PyExc_ValueError, "bad arguments");
    if (!(walk.stack = PyMem_Malloc((size_t)walk.most_steps + 1))) return PyErr_NoMemory();
    for (Py_ssize_t before = -1; goes_on(&walk) && walk.size > before;) {
        char *data;
        Py_ssize_t size;
        PyObject *chunk = PyObject_CallFunction(read_at, "n", before = walk.size);
        if (chunk && PyBytes_AsStringAndSize(chunk, &data, &size) == 0)
            walk_chunk(&walk, (const unsigned char *)data, size, opcodes);
        Py_XDECREF(chunk);
    }
    PyMem_Free(walk.stack);
    return PyErr_Occurred() ? NULL : Py_BuildValue("nnn", walk.steps, walk.size, walk.depth);
}

static PyMethodDef methods[] = {
    {"json_levels", json_levels, METH_VARARGS, "json_levels(text, most_levels, most_values) -> values at each level"},
    {"pickle_extent", pickle_extent, METH_VARARGS, "pickle_extent(read_at, opcodes, *limits) -> (steps, size, depth)"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_scan", NULL, -1, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__scan(void) { return PyModule_Create(&definition); }
