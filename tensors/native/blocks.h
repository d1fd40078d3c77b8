/* ggml's block types, as GGUF files hold them. Plain C99, with no dependency on Python. */
#ifndef WEIGHTCAST_BLOCKS_H
#define WEIGHTCAST_BLOCKS_H

#include <stdint.h>

#include "cast.h"

struct wc_block_type {
    const char *name;
    size_t values, bytes;
    void (*decode)(const uint8_t *blocks, size_t count, float *values);
};

/* NULL if there is no kernel for the type. */
const struct wc_block_type *wc_block_type(const struct wc_path *path, const char *name);

/* Rounds `count` blocks to Q8_0 or Q4_0, by `bits`. Returns whether a scale overflows fp16. */
int wc_ggml_nearest(const struct wc_path *path, const char *source, enum wc_format format, size_t count, int bits,
                    int8_t *codes, char *scales);

/* `count` bytes from `first` on give `width` bits each, from `shift` up, to those from `start` on, from `place` up. */
struct wc_move {
    int32_t first, shift, start, place, count, width;
};

void wc_move_bits(const struct wc_move *move, const uint8_t *source, size_t source_stride, uint8_t *target,
                  size_t target_stride, size_t rows);

#endif
