#include "maps/table_walk.cuh"
#include "window/window.h"

namespace mmsparse::cuda {
namespace {

constexpr int kAtOnce = 4;

// A thread takes V channels in each of the kParts parts of one row. Two parts halve what walking
// the table costs for each byte, which dominates where a window holds a single input.
template <class T, int V, int kParts, bool kWeighted, bool kScaled>
__global__ void __launch_bounds__(kBlock) window_sums_kernel(const WindowJob job) {
  using Sum = Accumulator<T>;
  static_assert(!kWeighted || kParts == 1);
  constexpr int kSources = kAtOnce / kParts;
  const Spot<V> spot(job.channels);
  const unsigned part = spot.channels / kParts;
  if (!spot.within(job.table.rows) || spot.channel >= part) return;
  const Column<T, V> features[2] = {{job.features, spot},
                                    {job.features, spot.channel + part, spot.channels}};
  const Column<Sum, V> weight(job.weight, spot);
  Pack<Sum, V> sums[kParts] = {};
  if (kWeighted && job.bias)
    sums[0] = load_pack<V>(static_cast<const Sum*>(job.bias) + spot.channel);
  Pending<T, V> pending[kSources][kParts];
  Sum scales[kSources];
  int count = 0;
  for_each_source<kSources>(
      job.table, spot.row, job.sources,
      [&](int i, unsigned source) {
        MMS_UNROLL
        for (int p = 0; p < kParts; ++p) pending[i][p] = features[p][source];
        if (kScaled) scales[i] = __ldg(static_cast<const Sum*>(job.scales) + source);
      },
      [&](int i, int k, int) {
        Pack<Sum, V> factors;
        if (kWeighted) factors = weight[job.weight_row(k)].get();
        MMS_UNROLL
        for (int p = 0; p < kParts; ++p) {
          const auto values = pending[i][p].get();
          MMS_UNROLL
          for (int v = 0; v < V; ++v)
            sums[p][v] += Sum(values[v]) * (kWeighted ? factors[v] : kScaled ? scales[i] : Sum(1));
        }
        ++count;
      });
  Sum share = 1;
  if (!kWeighted && job.average) {
    share /= Sum(max(count, 1));
    if (job.shares && !spot.channel) static_cast<Sum*>(job.shares)[spot.row] = share;
  }
  MMS_UNROLL
  for (int p = 0; p < kParts; ++p) {
    Pack<T, V> result;
    MMS_UNROLL
    for (int v = 0; v < V; ++v) result[v] = T(sums[p][v] * share);
    store_pack(static_cast<T*>(job.out) + spot.element() + p * part, result);
  }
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
    constexpr int V = width(), kParts = V > 1 ? 2 : 1;
    const int rows = job.table.rows;
    if (job.weight)
      return launch_rows(context, window_sums_kernel<T, V, 1, true, false>, rows, V, job);
    const bool splits = job.channels % (4 * V) == 0;  // into whole 32-byte sectors
    const auto whole = job.scales ? window_sums_kernel<T, V, 1, false, true>
                                  : window_sums_kernel<T, V, 1, false, false>;
    const auto split = job.scales ? window_sums_kernel<T, V, kParts, false, true>
                                  : window_sums_kernel<T, V, kParts, false, false>;
    launch_rows(context, splits ? split : whole, rows, splits ? V * kParts : V, job);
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
