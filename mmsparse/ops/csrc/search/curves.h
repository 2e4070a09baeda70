// Codes along space-filling curves. `Word` is a uint32_t, or a SIMD vector of them.
#pragma once

#include "search/search.h"

namespace mmsparse {

constexpr int kMaxCurveDepth = 21;

// The low `depth` bits of a coordinate, with x and y swapped if the job says so.
MMS_INLINE uint32_t curve_coordinate(const CurveJob& job, int64_t row, int axis) {
  const int64_t at = row * 3 + (job.swap_xy && axis < 2 ? 1 - axis : axis);
  const uint32_t value = job.wide ? uint32_t(static_cast<const int64_t*>(job.coords)[at])
                                  : uint32_t(static_cast<const int*>(job.coords)[at]);
  return value & ((1u << job.depth) - 1);
}

// Skilling's transform ("Programming the Hilbert curve", 2004): afterwards the interleaved bits of
// the axes are the Gray code of the place on the curve.
template <class Word>
MMS_INLINE void untwist(Word (&axes)[3], int depth) {
  for (int bit = depth - 1; bit > 0; --bit) {
    const uint32_t below = (1u << bit) - 1;
    MMS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const Word set = 0u - (axes[axis] >> bit & 1u);
      const Word exchanged = (axes[0] ^ axes[axis]) & below & ~set;
      axes[0] ^= (set & below) | exchanged;
      axes[axis] ^= exchanged;
    }
  }
}

// Moves bit i of 21 to bit 3i.
MMS_INLINE uint64_t spread_bits(uint64_t bits) {
  bits = (bits | bits << 32) & 0x001f00000000ffff;
  bits = (bits | bits << 16) & 0x001f0000ff0000ff;
  bits = (bits | bits << 8) & 0x100f00f00f00f00f;
  bits = (bits | bits << 4) & 0x10c30c30c30c30c3;
  return (bits | bits << 2) & 0x1249249249249249;
}

MMS_INLINE uint64_t interleave(uint32_t x, uint32_t y, uint32_t z) {
  return spread_bits(x) << 2 | spread_bits(y) << 1 | spread_bits(z);
}

MMS_INLINE uint64_t from_gray_code(uint64_t code) {
  MMS_UNROLL
  for (int step = 0; step < 6; ++step) code ^= code >> (1 << step);
  return code;
}

}  // namespace mmsparse
