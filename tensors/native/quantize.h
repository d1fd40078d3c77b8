/* The loops of quantisation, over one row. Plain C99, with no dependency on Python. */
#ifndef WEIGHTCAST_QUANTIZE_H
#define WEIGHTCAST_QUANTIZE_H

#include <stdint.h>

#include "cast.h"

/* Stores the largest magnitude of each `group` of values, in their own format, which is 16 or 32 bits wide. */
void wc_peaks(const struct wc_path *path, const char *source, enum wc_format format, size_t count, size_t group,
              char *peaks);

/* Divides each `group` of values by its fp32 scale, and rounds to nearest even: to e4m3 if `fp8`, else to int8.
 * The scales must keep the quotients within range. */
void wc_quantize(const struct wc_path *path, const char *source, enum wc_format format, size_t count, size_t group,
                 const char *scales, char *target, int fp8);

enum wc_codes { WC_UNSIGNED, WC_SIGNED, WC_FLOATS, WC_INDICES, WC_KINDS_OF_CODES };

/* Neighbouring columns of one group. They start where the run before them ends. */
struct wc_run {
    uint32_t end, group;
};

/* Stores (level - zero) * scale for `count` runs, with the zero and the scale of each run's group. A code is its own
 * level, or an index into 256 `levels`. `target` may be unaligned. */
void wc_dequantize(const struct wc_path *path, enum wc_codes kind, const char *codes, const struct wc_run *runs,
                   size_t count, const float *levels, const float *zeros, const float *scales, char *target);

/* Rounds a multiple of 16 values to NVFP4, and stores either their codes in pairs or each group's e4m3 scale. */
void wc_nvfp4(const struct wc_path *path, const char *source, enum wc_format format, size_t count, float global_scale,
              char *target, int wants_codes);

#endif
