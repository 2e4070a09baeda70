// The second launch of a sum over rows: it adds up the blocks' partial sums in a fixed order.
#pragma once

#include "common/cuda.cuh"

namespace mmsparse::cuda {

// Each part is a row of `pitch` sums, which belong to these vectors in turn.
struct Totals {
  static constexpr int kMostVectors = 4;
  const void* partials;
  int parts, pitch;
  ChannelVector vectors[kMostVectors];
  int lengths[kMostVectors];
};

// `slices` threads share a column.
template <class Sum>
static __global__ void __launch_bounds__(kBlock) totals_kernel(const Totals totals, int slices) {
  __shared__ Sum of_thread[kBlock];
  const int lanes = kBlock / slices, column = blockIdx.x * lanes + threadIdx.x % lanes;
  ChannelVector to;
  int place = 0, first = 0;
  MMS_UNROLL
  for (int i = 0; i < Totals::kMostVectors; first += totals.lengths[i++])
    if (in_range(column - first, totals.lengths[i])) to = totals.vectors[i], place = column - first;
  Sum sum = 0;
  if (to.data) {
#pragma unroll 8
    for (int part = threadIdx.x / lanes; part < totals.parts; part += slices)
      sum += static_cast<const Sum*>(totals.partials)[int64_t(part) * totals.pitch + column];
  }
  of_thread[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= lanes || !to.data) return;
  for (int other = threadIdx.x + lanes; other < kBlock; other += lanes) sum += of_thread[other];
  store_as(to.data, to.dtype, place, sum);
}

template <class Sum>
void launch_totals(const Context& context, const Totals& totals) {
  int slices = 1;
  while (slices < 32 && slices * 16 < totals.parts) slices *= 2;
  totals_kernel<Sum>
      <<<ceil_div(totals.pitch, kBlock / slices), kBlock, 0, stream_of(context)>>>(totals, slices);
}

}  // namespace mmsparse::cuda
