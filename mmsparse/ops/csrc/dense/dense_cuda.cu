#include "common/cuda.cuh"
#include "dense/dense.h"

namespace mmsparse::cuda {
namespace {

constexpr int kRowThreads = 16;

template <class Value>
__global__ void copy_sites_kernel(const DenseJob job) {
  const int row = item_index() / kRowThreads;
  if (row >= job.rows.live()) return;
  const int64_t place = job.place_of(row);
#pragma unroll 4
  for (int channel = threadIdx.x % kRowThreads; channel < job.channels; channel += kRowThreads)
    job.copy<Value>(row, place, channel);
}

}  // namespace

void copy_sites(const Context& context, const DenseJob& job) {
  job.dispatch([&](auto zero) {
    launch_items(context, copy_sites_kernel<decltype(zero)>,
                 int64_t(job.rows.capacity) * kRowThreads, job);
  });
}

}  // namespace mmsparse::cuda
