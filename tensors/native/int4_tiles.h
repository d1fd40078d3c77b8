/* Rounds matrices to tiles of 4-bit weights. tensors/int4_tiles.py defines the format and the search. */
#ifndef WEIGHTCAST_INT4_TILES_H
#define WEIGHTCAST_INT4_TILES_H

#include "matrix.h"

/* int4_tiles(fp32 [16 * tiles, 32 * groups], bytes [tiles, 288 * groups]) -> whether every group found a scale. */
PyObject *wc_int4_tiles(PyObject *self, PyObject *args);

#endif
