/* Rounds matrices to yalm's int4. quantization/algorithms/quarter_steps.py explains the search. */
#ifndef WEIGHTCAST_QUARTER_STEPS_H
#define WEIGHTCAST_QUARTER_STEPS_H

#include "matrix.h"

/* quarter_steps(fp32 [16 * tiles, 32 * groups], codes, scales, zeros) -> whether every group found a scale. */
PyObject *wc_quarter_steps(PyObject *self, PyObject *args);

#endif
