// The exponential of a vector of any width, for the softmax of *_simd.cpp files.
#pragma once

#include <cmath>

#include "common/simd.h"

namespace mmsparse::MMS_ISA {

// In float32 it is good to an ulp or two on [-80, 88], is 0 below that and stops growing above.
template <class Vector>
MMS_INLINE Vector exponential(Vector given) {
  if constexpr (sizeof given[0] == sizeof(float)) {
    // exp(x) = 2^n exp(x - n ln 2), and the latter's series is short.
    using Bits = decltype(given < given);
    constexpr float kRounder = 12582912.f + 127;  // leaves n's biased exponent in the low bits
    const Vector zero = {};
    Vector x = given > 88.f ? zero + 88.f : given;
    x = given < -80.f ? zero : x;
    const Vector rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
    x = x - n * 0.693359375f + n * 2.12194440e-4f;
    Vector series = zero + 1.f / 720;
    for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * x + term;
    return given < -80.f ? zero : series * Vector((Bits(rounded) & 255) << 23);
  } else {
    for (size_t lane = 0; lane < sizeof given / sizeof given[0]; ++lane)
      given[lane] = std::exp(given[lane]);
    return given;
  }
}

}  // namespace mmsparse::MMS_ISA
