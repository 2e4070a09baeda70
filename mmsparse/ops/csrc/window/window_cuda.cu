#include "window/gather.cuh"
#include "window/window.h"

namespace mmsparse::cuda {
namespace {

constexpr int kAtOnce = 4;

// A thread takes V channels of one row.
template <class T, int V, bool kWeighted>
__global__ void __launch_bounds__(kBlock) window_sums_kernel(const WindowJob job) {
  using Sum = Accumulator<T>;
  const int64_t own = item_index() * V, row = own / job.channels;
  if (row >= job.table.rows) return;
  const int channel = int(own - row * job.channels);
  const T* features = static_cast<const T*>(job.features) + channel;
  Pack<Sum, V> sums = {};
  if (kWeighted && job.bias) sums = load_pack<V>(static_cast<const Sum*>(job.bias) + channel);
  Pack<T, V> values[kAtOnce];
  Sum scales[kAtOnce];
  int count = 0;
  for_each_source<kAtOnce>(
      job.table, row, job.sources,
      [&](int i, int source) {
        values[i] = load_pack<V>(features + int64_t(source) * job.channels);
        if (!kWeighted) scales[i] = job.scales ? static_cast<const Sum*>(job.scales)[source] : 1;
      },
      [&](int i, int k, int) {
        Pack<Sum, V> factors;
        if (kWeighted)
          factors = load_pack<V>(static_cast<const Sum*>(job.weight) + job.weight_row(k) + channel);
        MMS_UNROLL
        for (int v = 0; v < V; ++v)
          sums[v] += Sum(values[i][v]) * (kWeighted ? factors[v] : scales[i]);
        ++count;
      });
  Sum share = 1;
  if (!kWeighted && job.average) {
    share /= Sum(max(count, 1));
    if (job.shares && !channel) static_cast<Sum*>(job.shares)[row] = share;
  }
  Pack<T, V> result;
  MMS_UNROLL
  for (int v = 0; v < V; ++v) result[v] = T(sums[v] * share);
  store_pack(static_cast<T*>(job.out) + own, result);
}

// A block takes one part of one offset's pairs, `slots` of them at a time, and a thread V channels.
template <class T, int V>
__global__ void __launch_bounds__(kBlock) pair_products_kernel(const PairProductJob job) {
  using Sum = Accumulator<T>;
  __shared__ Sum shared[V][kBlock];
  const int lanes = min(job.channels / V, kBlock), slots = kBlock / lanes;
  const int slot = threadIdx.x / lanes, channel = (blockIdx.z * lanes + threadIdx.x % lanes) * V;
  const int k = blockIdx.x, part = blockIdx.y;
  const bool active = slot < slots && channel < job.channels;
  const T* sources = static_cast<const T*>(job.sources) + channel;
  const T* rows = static_cast<const T*>(job.rows) + channel;
  Sum sums[V] = {};
  const int end = active ? job.part_start(k, part + 1) : 0;
  for (int at = job.part_start(k, part) + slot; at < end; at += slots * kAtOnce) {
    Pair pairs[kAtOnce];
    Pack<T, V> left[kAtOnce], right[kAtOnce];
    MMS_UNROLL
    for (int i = 0; i < kAtOnce; ++i)
      pairs[i] = at + i * slots < end ? job.lists.pairs[at + i * slots] : Pair{-1, -1};
    MMS_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      left[i] = right[i] = {};
      if (!job.valid(pairs[i])) continue;
      left[i] = load_pack<V>(sources + int64_t(pairs[i].source) * job.channels);
      right[i] = load_pack<V>(rows + int64_t(pairs[i].row) * job.channels);
    }
    MMS_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      MMS_UNROLL
      for (int v = 0; v < V; ++v) sums[v] += Sum(left[i][v]) * Sum(right[i][v]);
    }
  }
  MMS_UNROLL
  for (int v = 0; v < V; ++v) shared[v][threadIdx.x] = sums[v];
  __syncthreads();
  // The block's lanes * V channels are totalled side by side.
  Sum* to = static_cast<Sum*>(job.partials) + (int64_t(part) * job.volume + k) * job.channels;
  for (int i = threadIdx.x; i < lanes * V; i += kBlock) {
    const int own = blockIdx.z * lanes * V + i;
    Sum total = 0;
    for (int from = 0; from < slots; ++from) total += shared[i % V][from * lanes + i / V];
    if (own < job.channels) to[own] = total;
  }
}

}  // namespace

void window_sums(const Context& context, const WindowJob& job) {
  dispatch_packs(job.dtype, job.channels, {job.features, job.out, job.weight, job.bias},
                 [&](auto zero, auto width) {
                   using T = decltype(zero);
                   launch_items(context,
                                job.weight ? window_sums_kernel<T, width(), true>
                                           : window_sums_kernel<T, width(), false>,
                                int64_t(job.table.rows) * job.channels / width(), job);
                 });
}

// A part's offsets run side by side, since they read much the same rows.
void pair_products(const Context& context, const PairProductJob& job) {
  dispatch_packs(job.dtype, job.channels, {job.sources, job.rows}, [&](auto zero, auto width) {
    const dim3 blocks(job.volume, job.parts, ceil_div(job.channels / width(), kBlock));
    const auto kernel = pair_products_kernel<decltype(zero), width()>;
    kernel<<<blocks, kBlock, 0, stream_of(context)>>>(job);
  });
}

}  // namespace mmsparse::cuda
