/* Conversions between float formats. Plain C99, with no dependency on Python. */
#ifndef WEIGHTCAST_CAST_H
#define WEIGHTCAST_CAST_H

#include <stddef.h>

/* tensors/kernels.py numbers the formats in the same order. */
enum wc_format { WC_F32, WC_F16, WC_BF16, WC_E5M2, WC_E4M3, WC_FORMATS };
extern const size_t wc_format_size[WC_FORMATS];

/* One implementation of the conversions, for one instruction set. */
struct wc_path {
    const char *name;
    void (*widen[WC_FORMATS])(const char *source, char *floats, size_t count);
    void (*narrow[WC_FORMATS])(const char *floats, char *target, size_t count);
    int (*not_finite[WC_FORMATS])(const char *values, size_t count);
    /* Optional: the commonest cast in one pass. Returns whether a result is not finite. */
    int (*bf16_to_f16)(const char *source, char *target, size_t count);
};

/* The paths that this processor can run, fastest first, then NULL. */
const struct wc_path *const *wc_paths(void);

/* Rounds to nearest even; equal formats copy the bytes. Returns whether a result is NaN or infinite. */
int wc_convert(const struct wc_path *path, const char *source, enum wc_format from, char *target, enum wc_format to,
               size_t count);

#endif
