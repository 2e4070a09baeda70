#include "common/cuda.cuh"
#include "search/curves.h"

namespace mmsparse::cuda {
namespace {

__global__ void curve_codes_kernel(CurveJob job) {
  const int64_t row = item_index();
  if (row >= job.rows) return;
  uint32_t axes[3];
  MMS_UNROLL
  for (int axis = 0; axis < 3; ++axis) axes[axis] = curve_coordinate(job, row, axis);
  if (job.hilbert) untwist(axes, job.depth);
  const uint64_t code = interleave(axes[0], axes[1], axes[2]);
  job.codes[row] = job.hilbert ? from_gray_code(code) : code;
}

}  // namespace

void curve_codes(const Context& context, const CurveJob& job) {
  launch_items(context, curve_codes_kernel, job.rows, job);
}

}  // namespace mmsparse::cuda
