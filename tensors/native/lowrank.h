/* Adding a low-rank product to a matrix of floats. Plain C99, with no dependency on Python. */
#ifndef WEIGHTCAST_LOWRANK_H
#define WEIGHTCAST_LOWRANK_H

#include <stddef.h>

/* out[rows][columns] += left[rows][rank] * right[rank][columns], all dense.
 *
 * Each element's products are rounded and summed in order of rank, and that sum is then added to it. Nothing is fused,
 * so numpy and every path here give the same bits. The widest vectors of at most `lanes` floats are used. */
void wc_add_product(float *out, const float *left, const float *right, size_t rows, size_t columns, size_t rank,
                    int lanes);

#endif
