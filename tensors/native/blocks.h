/* ggml's block types, as GGUF files hold them. Plain C99, with no dependency on Python. */
#ifndef WEIGHTCAST_BLOCKS_H
#define WEIGHTCAST_BLOCKS_H

#include <stdint.h>

#include "cast.h"

struct wc_block_type {
    const char *name;
    size_t values, bytes;
    void (*decode)(const uint8_t *blocks, size_t count, float *values);
    /* NULL for a type that is only read. It leaves the scales, in fp32, to the caller. */
    void (*encode)(const float *values, size_t count, uint8_t *blocks, float *scales);
};

/* NULL if there is no kernel for the type. */
const struct wc_block_type *wc_block_type(const struct wc_path *path, const char *name);

/* Rounds `count` blocks of values. Returns whether a scale overflows fp16. */
int wc_encode_blocks(const struct wc_path *path, const struct wc_block_type *type, const char *source,
                     enum wc_format format, size_t count, uint8_t *blocks);

#endif
