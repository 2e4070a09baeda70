// Arithmetic on single numbers, for the CPU and CUDA alike.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/inlining.h"

namespace mmsparse {

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

MMS_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
MMS_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// True for 0 <= row < rows. Every index read from a caller's tensor goes through this.
MMS_INLINE bool in_range(int row, int rows) { return unsigned(row) < unsigned(rows); }

// False for NaN.
MMS_INLINE bool fits_int(double whole) { return whole >= -2147483648.0 && whole <= 2147483647.0; }

// For an array of float32, or of float64 if `wide`, whose type is not worth a template argument.
MMS_INLINE double real_at(const void* data, bool wide, int64_t i) {
  return wide ? static_cast<const double*>(data)[i] : static_cast<const float*>(data)[i];
}

}  // namespace mmsparse
