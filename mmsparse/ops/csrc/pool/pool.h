// Max pooling over a neighbour table. Absent sites do not count, and a row with none gives zero.
#pragma once

#include "maps/maps.h"

namespace mmsparse {

struct MaxPoolJob {
  DType dtype;
  int channels, sources;
  Table table;
  const void* features;  // (sources, channels)
  void* out;             // (table rows, channels)
  int* winners;          // optional, like `out`: the first source row that holds the maximum
};

// The gradient goes to the winners, or without them to every source that equals the maximum.
struct MaxPoolGradJob {
  DType dtype;
  int channels, outputs;
  Table transposed;
  const void *features, *out, *grad;
  const int* winners;
  void* grad_features;
};

// NaN beats every number, as in torch.
template <class T>
MMS_INLINE bool beats(T value, T best) {
  return (value > best) | (value != value);
}

// clang-format off
MMS_SIMD_LAUNCHERS(
    void max_pool(const Context&, const MaxPoolJob& job);
    void max_pool_backward(const Context&, const MaxPoolGradJob& job);)
// clang-format on

void max_pool(const Tensor& features, const Tensor& table, const Tensor& out,
              const Tensor& winners);
void max_pool_backward(const Tensor& features, const Tensor& out, const Tensor& winners,
                       const Tensor& grad, const Tensor& transposed, const Tensor& grad_features);

template <class Module>
void bind_pool(Module& module) {
  module.def("max_pool", &max_pool);
  module.def("max_pool_backward", &max_pool_backward);
}

}  // namespace mmsparse
