// The few steps of these ops for which `_ext` has torch.
#pragma once

#include <cstring>

#include "common/context.h"

namespace mmsparse {

// The places of the `count` largest values in each row, best first. NaN is the largest, and of
// equal values the earlier wins.
struct LargestJob {
  const float* values;  // (rows, length)
  int rows, length, count;
  int64_t* places;  // (rows, count)

  // Rises as values fall.
  MMS_INLINE uint32_t key(int64_t item) const {
    const float value = values[item] + 0.0f;  // makes -0 into 0
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? 0 : bits >> 31 ? bits : bits ^ 0x7fffffff;
  }

  // The maximum of a short row, such as a point's classes, needs no sort.
  bool scans() const { return count == 1 && length <= 256; }
  MMS_INLINE void scan(int64_t row) const {
    int best = 0;
    for (int i = 1; i < length; ++i)
      best = key(row * length + i) < key(row * length + best) ? i : best;
    places[row] = best;
  }
};

// clang-format off
MMS_LAUNCHERS(
    int64_t largest_workspace_bytes(const LargestJob& job);
    void find_largest(const Context&, const LargestJob& job, char* workspace);
    void find_angles(const Context&, const float* y, const float* x, float* out, int64_t count);)
// clang-format on

namespace cuda {
void fill_zeros(const Context&, void* data, int64_t bytes);
// Either side may be pageable memory of the host. A copy to that waits for the stream.
void copy_bytes(const Context&, void* to, const void* from, int64_t bytes);
}  // namespace cuda

}  // namespace mmsparse
