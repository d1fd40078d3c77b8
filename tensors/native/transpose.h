/* Matrix transposition. Plain C99, with no dependency on Python. */
#ifndef WEIGHTCAST_TRANSPOSE_H
#define WEIGHTCAST_TRANSPOSE_H

#include <stddef.h>

/* `source` has `rows` by `columns` elements of `size` bytes. Strides are in bytes. */
void wc_transpose(const char *source, size_t source_stride, char *target, size_t target_stride, size_t rows,
                  size_t columns, size_t size);

#endif
