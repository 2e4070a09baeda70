// The depth gradient of bev_pool. Its other steps are the weighted sums of segment/segment.h.
#pragma once

#include "common/context.h"

namespace mmsparse {

// out[pixel, bin] is the dot product of features[pixel] and grad[cells[pixel, bin]].
struct DepthGradJob {
  DType dtype;
  int pixels, bins, channels, cell_count;
  const int* cells;
  const void *features, *grad;
  void* out;  // of the accumulator type
};

MMS_SIMD_LAUNCHERS(void depth_grad(const Context&, const DepthGradJob& job);)

void bev_pool_depth_grad(const Tensor& features, const Tensor& grad, const Tensor& cells,
                         const Tensor& out);

template <class Module>
void bind_bev_pool(Module& module) {
  module.def("bev_pool_depth_grad", &bev_pool_depth_grad);
}

}  // namespace mmsparse
