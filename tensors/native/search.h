/* The search for each group's scale and offset. quantization/algorithms/groups.py explains it, and gives the same bits. */
#ifndef WEIGHTCAST_SEARCH_H
#define WEIGHTCAST_SEARCH_H

#include "matrix.h"

/* It is written with the vector types of GCC and Clang. Other compilers leave the work to numpy. */
#ifdef __GNUC__
PyObject *wc_search(PyObject *self, PyObject *args);
#endif

#endif
