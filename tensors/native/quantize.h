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

/* Stores (code - zero) * scale, with the zero and the scale of each code's own group. `target` may be unaligned. */
void wc_dequantize(const uint8_t *codes, const uint32_t *groups, size_t count, const float *zeros, const float *scales,
                   char *target);

/* Rounds a multiple of 16 values to NVFP4, and stores either their codes in pairs or each group's e4m3 scale. */
void wc_nvfp4(const struct wc_path *path, const char *source, enum wc_format format, size_t count, float global_scale,
              char *target, int wants_codes);

#endif
