// Weighted sums over the windows of a neighbour table: sum and average pooling, and channel-wise
// convolution. With the transposed table, the same sums are their gradients.
#pragma once

#include "maps/maps.h"

namespace mmsparse {

// Pointers other than `features` and `out` are optional, and of the accumulator type.
struct WindowJob {
  DType dtype;
  int channels, sources;
  Table table;
  const void* features;  // (sources, channels)
  void* out;             // (table rows, channels)

  // Pooling.
  const void* scales;  // (sources,): a factor for each source
  bool average;
  void* shares;  // (table rows,): receives the factor that averaged each row

  // Convolution.
  const void *weight, *bias;  // (volume, channels) and (channels,)
  bool mirrored;              // the weight's rows are taken in reverse

  MMS_INLINE int weight_row(int k) const { return mirrored ? table.volume - 1 - k : k; }
};

// For each offset and channel, the sum over its pairs of sources[pair.source] * rows[pair.row].
struct PairProductJob {
  DType dtype;
  int channels, volume, parts, source_count, row_count;
  PairLists lists;
  const void *sources, *rows;
  void* partials;  // (parts, volume, channels), of the accumulator type

  MMS_INLINE int part_start(int k, int part) const {
    return lists.start(k) + int(int64_t(lists.count(k)) * part / parts);
  }
  MMS_INLINE bool valid(Pair pair) const {
    return in_range(pair.source, source_count) && in_range(pair.row, row_count);
  }
};

// clang-format off
MMS_SIMD_LAUNCHERS(
    void window_sums(const Context&, const WindowJob& job);
    void pair_products(const Context&, const PairProductJob& job);)
// clang-format on

void sum_pool(const Tensor& features, const Tensor& table, const Tensor& scales, bool average,
              const Tensor& out, const Tensor& shares);
void channelwise_conv(const Tensor& features, const Tensor& table, const Tensor& weight,
                      bool mirrored, const Tensor& bias, const Tensor& out);
void pair_products(const Tensor& sources, const Tensor& rows, const Tensor& pairs,
                   const Tensor& starts, const Tensor& partials);

template <class Module>
void bind_window(Module& module) {
  module.def("sum_pool", &sum_pool);
  module.def("channelwise_conv", &channelwise_conv);
  module.def("pair_products", &pair_products);
}

}  // namespace mmsparse
