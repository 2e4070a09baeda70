#include "window/gather.cuh"
#include "window/window.h"

namespace mmsparse::cuda {
namespace {

constexpr int kAtOnce = 4;

// A thread takes V channels of one row.
template <class T, int V, bool kWeighted, bool kScaled>
__global__ void __launch_bounds__(kBlock) window_sums_kernel(const WindowJob job) {
  using Sum = Accumulator<T>;
  const Spot<V> spot(job.channels);
  if (!spot.within(job.table.rows)) return;
  const Column<T, V> features(job.features, spot);
  const Column<Sum, V> weight(job.weight, spot);
  Pack<Sum, V> sums = {};
  if (kWeighted && job.bias) sums = load_pack<V>(static_cast<const Sum*>(job.bias) + spot.channel);
  Pending<T, V> pending[kAtOnce];
  Sum scales[kAtOnce];
  int count = 0;
  for_each_source<kAtOnce>(
      job.table, spot.row, job.sources,
      [&](int i, unsigned source) {
        pending[i] = features[source];
        if (kScaled) scales[i] = __ldg(static_cast<const Sum*>(job.scales) + source);
      },
      [&](int i, int k, int) {
        Pack<Sum, V> factors;
        if (kWeighted) factors = weight[job.weight_row(k)].get();
        const auto values = pending[i].get();
        MMS_UNROLL
        for (int v = 0; v < V; ++v)
          sums[v] += Sum(values[v]) * (kWeighted ? factors[v] : kScaled ? scales[i] : Sum(1));
        ++count;
      });
  if (!kWeighted && job.average) {
    const Sum share = 1 / Sum(max(count, 1));
    if (job.shares && !spot.channel) static_cast<Sum*>(job.shares)[spot.row] = share;
    MMS_UNROLL
    for (int v = 0; v < V; ++v) sums[v] *= share;
  }
  Pack<T, V> result;
  MMS_UNROLL
  for (int v = 0; v < V; ++v) result[v] = T(sums[v]);
  store_pack(static_cast<T*>(job.out) + spot.element(), result);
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
  const Column<T, V> sources(job.sources, channel, job.channels),
      rows(job.rows, channel, job.channels);
  Sum sums[V] = {};
  const int end = active ? job.part_start(k, part + 1) : 0;
  for (int at = job.part_start(k, part) + slot; at < end; at += slots * kAtOnce) {
    Pair pairs[kAtOnce];
    Pending<T, V> left[kAtOnce], right[kAtOnce];
    MMS_UNROLL
    for (int i = 0; i < kAtOnce; ++i)
      pairs[i] = at + i * slots < end ? job.lists.pairs[at + i * slots] : Pair{-1, -1};
    MMS_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      left[i] = right[i] = {};
      if (job.valid(pairs[i])) left[i] = sources[pairs[i].source], right[i] = rows[pairs[i].row];
    }
    MMS_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const auto one = left[i].get(), other = right[i].get();
      MMS_UNROLL
      for (int v = 0; v < V; ++v) sums[v] += Sum(one[v]) * Sum(other[v]);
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
  const auto launch = [&](auto zero, auto width) {
    using T = decltype(zero);
    const auto kernel = job.weight   ? window_sums_kernel<T, width(), true, false>
                        : job.scales ? window_sums_kernel<T, width(), false, true>
                                     : window_sums_kernel<T, width(), false, false>;
    launch_rows(context, kernel, job.table.rows, width(), job);
  };
  dispatch_packs(job.dtype, job.channels, {job.features, job.out, job.weight, job.bias}, launch);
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
