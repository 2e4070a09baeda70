// A thread keeps the same pack of channels, and a block covers `slots` rows at a time.
#include "rows/linear.h"
#include "rows/totals.cuh"

namespace mmsparse::cuda {
namespace {

template <class T, int V>
__global__ void __launch_bounds__(kBlock) column_sums_kernel(const ColumnSumJob job, int lanes) {
  using Sum = Accumulator<T>;
  __shared__ Pack<Sum, V> of_thread[kBlock];
  const int slots = kBlock / lanes, slot = threadIdx.x / lanes, rows = job.rows.live();
  const int channel = (blockIdx.y * lanes + threadIdx.x % lanes) * V;
  Pack<Sum, V> sums = {};
  if (slot < slots && channel < job.channels) {
#pragma unroll 8
    for (int row = blockIdx.x * slots + slot; row < rows; row += gridDim.x * slots) {
      const auto values =
          load_pack<V>(static_cast<const T*>(job.x) + int64_t(row) * job.channels + channel);
      MMS_UNROLL
      for (int v = 0; v < V; ++v) sums[v] += Sum(values[v]);
    }
  }
  of_thread[threadIdx.x] = sums;
  __syncthreads();
  const int first = blockIdx.y * lanes * V;
  for (int c = threadIdx.x; c < min(lanes * V, job.channels - first); c += kBlock) {
    Sum sum = 0;
    for (int other = 0; other < slots; ++other) sum += of_thread[other * lanes + c / V][c % V];
    static_cast<Sum*>(job.partials)[int64_t(blockIdx.x) * job.channels + first + c] = sum;
  }
}

}  // namespace

void column_sums(const Context& context, const ColumnSumJob& job) {
  if (!job.channels) return;
  dispatch_packs(job.dtype, job.channels, {job.x}, [&](auto zero, auto width) {
    using T = decltype(zero);
    const int packs = job.channels / width(), lanes = std::min(packs, kBlock);
    if (job.parts)
      column_sums_kernel<T, width()>
          <<<dim3(job.parts, ceil_div(packs, lanes)), kBlock, 0, stream_of(context)>>>(job, lanes);
    launch_totals<Accumulator<T>>(
        context, {job.partials, job.parts, job.channels, {job.sums}, {job.channels}});
  });
}

}  // namespace mmsparse::cuda
