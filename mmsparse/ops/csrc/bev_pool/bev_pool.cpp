#include "bev_pool/bev_pool.h"

#include <climits>

#include "common/call.h"

namespace mmsparse {

void bev_pool_depth_grad(const Tensor& features, const Tensor& grad, const Tensor& cells,
                         const Tensor& out) {
  Call call("bev_pool backward", features);
  const int channels = call.channels(features), pixels = call.rows(features).capacity;
  call.expect("grad", grad, features.dtype, {kAny, channels});
  call.expect("cells", cells, DType::Int32, {pixels, kAny});
  call.expect("out", out, accumulator_of(features.dtype), {pixels, cells.shape[1]});
  if (!cells.numel()) return;
  call.at_most(cells.numel(), INT_MAX, "frustum points");
  const DepthGradJob job{
      features.dtype,  pixels,        int(cells.shape[1]), channels, call.rows(grad).capacity,
      cells.as<int>(), features.data, grad.data,           out.data};
  MMS_RUN_SIMD(call, depth_grad, job);
}

}  // namespace mmsparse
