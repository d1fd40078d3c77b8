#pragma once

// What loops.h needs. It is included before any change of target, so that the inline functions of these headers, of
// which the linker keeps one copy, run on every processor.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#include "cpu/kernels.h"

#define WEIGHTCAST_PRAGMA(text) _Pragma(#text)

// Compiles a stretch of one file for an instruction set, so that the build needs no flags for single files.
#ifdef __clang__
#define WEIGHTCAST_BEGIN_TARGET(features) \
  WEIGHTCAST_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define WEIGHTCAST_END_TARGET WEIGHTCAST_PRAGMA(clang attribute pop)
#else
#define WEIGHTCAST_BEGIN_TARGET(features) WEIGHTCAST_PRAGMA(GCC push_options) WEIGHTCAST_PRAGMA(GCC target(features))
#define WEIGHTCAST_END_TARGET WEIGHTCAST_PRAGMA(GCC pop_options)
#endif
