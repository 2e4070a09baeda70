#include "assignment/assignment.h"
#include "common/warp.cuh"

namespace mmsparse::cuda {
namespace {

struct OneWarp {
  static constexpr int size = kWarp;
  int member;

  __device__ void sync() const { __syncwarp(); }
  __device__ double greatest(double value) const {
    return warp_reduce(value, [](double a, double b) { return greater(a, b); });
  }
  __device__ NearestPlace nearest(NearestPlace own) const {
    for (int step = 1; step < kWarp; step *= 2)
      own = own.nearer({__shfl_xor_sync(kAllLanes, own.distance, step),
                        __shfl_xor_sync(kAllLanes, own.held, step),
                        __shfl_xor_sync(kAllLanes, own.place, step)});
    return own;
  }
};

// A block of one warp for each sample, so that each has a multiprocessor's cache to itself.
__global__ void assignment_kernel(const AssignmentJob job) {
  job.solve(blockIdx.x, OneWarp{lane_index()});
}

}  // namespace

void linear_assignment(const Context& context, const AssignmentJob& job) {
  assignment_kernel<<<job.samples, kWarp, 0, stream_of(context)>>>(job);
}

}  // namespace mmsparse::cuda
