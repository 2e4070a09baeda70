#include "bev_pool/bev_pool.h"
#include "common/cuda.cuh"

namespace mmsparse::cuda {
namespace {

constexpr int kLanes = 4;  // that share a frustum point

template <class T, int V>
__global__ void __launch_bounds__(kBlock) depth_grad_kernel(const DepthGradJob job) {
  using Sum = Accumulator<T>;
  const int64_t point = item_index() / kLanes;
  const bool exists = point < int64_t(job.pixels) * job.bins;
  const int cell = exists ? job.cells[point] : -1, lane = threadIdx.x % kLanes;
  Sum sum = 0;
  if (in_range(cell, job.cell_count)) {
    const int64_t pixel = int(point) / job.bins;
    const T* features = static_cast<const T*>(job.features) + pixel * job.channels;
    const T* grad = static_cast<const T*>(job.grad) + int64_t(cell) * job.channels;
    for (int channel = lane * V; channel < job.channels; channel += kLanes * V) {
      const Pack<T, V> a = load_pack<V>(features + channel), b = load_pack<V>(grad + channel);
      MMS_UNROLL
      for (int v = 0; v < V; ++v) sum += Sum(a[v]) * Sum(b[v]);
    }
  }
  for (int step = 1; step < kLanes; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  if (exists && !lane) static_cast<Sum*>(job.out)[point] = sum;
}

}  // namespace

void depth_grad(const Context& context, const DepthGradJob& job) {
  dispatch_packs(job.dtype, job.channels, {job.features, job.grad}, [&](auto zero, auto width) {
    launch_items(context, depth_grad_kernel<decltype(zero), decltype(width)::value>,
                 int64_t(job.pixels) * job.bins * kLanes, job);
  });
}

}  // namespace mmsparse::cuda
