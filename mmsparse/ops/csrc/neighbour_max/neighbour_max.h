// relu(max over neighbours of (features + weight · offset) + bias), with no grouped tensor.
#pragma once

#include "common/context.h"

namespace mmsparse {

struct NeighbourMaxJob {
  DType dtype;
  int sources, queries, slots, channels;
  const void* features;  // (sources, channels)
  const int* rows;       // (queries, slots). One that is out of range stands for zeros
  // These three are of the accumulator type.
  const void* offsets;  // (queries, slots, 3)
  const void* weight;   // (channels, 3)
  const void* bias;     // (channels,)
  void* out;            // (queries, channels)
  int* winners;         // optional, like `out`: the first slot that holds the maximum

  template <class T>
  MMS_INLINE void pool(int64_t query, int channel) const {
    using Sum = Accumulator<T>;
    const Sum* along = static_cast<const Sum*>(weight) + 3 * channel;
    const Sum x = along[0], y = along[1], z = along[2];
    Sum best = 0;
    int winner = 0;
    for (int slot = 0; slot < slots; ++slot) {
      const int row = rows[query * slots + slot];
      const Sum* offset = static_cast<const Sum*>(offsets) + 3 * (query * slots + slot);
      Sum value = x * offset[0] + y * offset[1] + z * offset[2];
      if (in_range(row, sources))
        value += Sum(static_cast<const T*>(features)[int64_t(row) * channels + channel]);
      const bool wins = (slot == 0) | (value > best) | (value != value);  // NaN is the largest
      best = wins ? value : best;
      winner = wins ? slot : winner;
    }
    best += static_cast<const Sum*>(bias)[channel];
    static_cast<T*>(out)[query * channels + channel] = T(best < 0 ? Sum(0) : best);
    if (winners) winners[query * channels + channel] = winner;
  }
};

MMS_LAUNCHERS(void neighbour_max(const Context&, const NeighbourMaxJob& job);)

void neighbour_max(const Tensor& features, const Tensor& rows, const Tensor& offsets,
                   const Tensor& weight, const Tensor& bias, const Tensor& out,
                   const Tensor& winners);

template <class Module>
void bind_neighbour_max(Module& module) {
  module.def("neighbour_max", &neighbour_max);
}

}  // namespace mmsparse
