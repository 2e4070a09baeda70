// Gathers go in row order, so they need no sort.
#include "common/cuda.cuh"
#include "segment/segment.h"

namespace mmsparse::cuda {
namespace {

constexpr int kRowsAtOnce = 4;  // loads that a thread has in flight, for each tensor

// A block covers kRowsAtOnce * slots rows of `lanes` packs.
template <class T, int V>
__global__ void __launch_bounds__(kBlock) gather_kernel(const GatherJob job, int lanes) {
  using Sum = Accumulator<T>;
  const int slots = kBlock / lanes, slot = threadIdx.x / lanes;
  const int channel = (blockIdx.y * lanes + threadIdx.x % lanes) * V;
  if (slot >= slots || channel >= job.channels) return;
  const int first = blockIdx.x * slots * kRowsAtOnce + slot;
  int ids[kRowsAtOnce];
  Pack<T, V> own[kRowsAtOnce] = {}, found[kRowsAtOnce] = {};
  MMS_UNROLL
  for (int i = 0; i < kRowsAtOnce; ++i) {
    const int row = first + i * slots;
    ids[i] = row >= job.rows ? -1 : job.ids ? job.ids[row] : row;
    if (row < job.rows && job.combine != Combine::Copy)
      own[i] = load_pack<V>(static_cast<const T*>(job.x) + int64_t(row) * job.channels + channel);
  }
  MMS_UNROLL
  for (int i = 0; i < kRowsAtOnce; ++i)
    if (in_range(ids[i], job.sources))
      found[i] = load_pack<V>(static_cast<const T*>(job.source) + int64_t(ids[i]) * job.channels +
                              channel);
  MMS_UNROLL
  for (int i = 0; i < kRowsAtOnce; ++i) {
    const int row = first + i * slots;
    if (row >= job.rows) continue;
    if (job.combine == Combine::Add) {
      MMS_UNROLL
      for (int v = 0; v < V; ++v) found[i][v] = T(Sum(own[i][v]) + Sum(found[i][v]));
    } else if (job.combine == Combine::Multiply && in_range(ids[i], job.sources)) {
      MMS_UNROLL
      for (int v = 0; v < V; ++v) found[i][v] = T(Sum(own[i][v]) * Sum(found[i][v]));
    }
    store_pack(static_cast<T*>(job.out) + row * job.pitch + channel, found[i]);
  }
}

template <class T, int V>
__global__ void __launch_bounds__(kBlock) weigh_kernel(const GatherJob job) {
  using Sum = Accumulator<T>;
  const int64_t item = item_index(), row = item / (job.channels / V);
  if (row >= job.rows) return;
  const int channel = int(item * V - row * job.channels);
  Sum sums[V] = {};
  for (int first = 0; first < job.fan; first += kRowsAtOnce) {
    Pack<T, V> found[kRowsAtOnce] = {};
    Sum weights[kRowsAtOnce] = {};
    MMS_UNROLL
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const int64_t cell = row * job.fan + first + i;
      const int id = first + i < job.fan ? job.ids[cell] : -1;
      if (!in_range(id, job.sources)) continue;
      found[i] =
          load_pack<V>(static_cast<const T*>(job.source) + int64_t(id) * job.channels + channel);
      weights[i] = static_cast<const Sum*>(job.weights)[cell];
    }
    MMS_UNROLL
    for (int i = 0; i < kRowsAtOnce; ++i) {
      MMS_UNROLL
      for (int v = 0; v < V; ++v) sums[v] += weights[i] * Sum(found[i][v]);
    }
  }
  Pack<T, V> out;
  MMS_UNROLL
  for (int v = 0; v < V; ++v) out[v] = T(sums[v]);
  store_pack(static_cast<T*>(job.out) + row * job.pitch + channel, out);
}

template <class T, int V>
void launch_gather(const Context& context, const GatherJob& job) {
  const int packs = job.channels / V, lanes = std::min(packs, kBlock);
  if (job.combine == Combine::Weigh)
    return launch_items(context, weigh_kernel<T, V>, int64_t(job.rows) * packs, job);
  const dim3 grid(ceil_div(job.rows, kBlock / lanes * kRowsAtOnce), ceil_div(packs, lanes));
  gather_kernel<T, V><<<grid, kBlock, 0, stream_of(context)>>>(job, lanes);
}

}  // namespace

void gather_rows(const Context& context, const GatherJob& job) {
  const auto pitch = reinterpret_cast<const void*>(job.pitch * size_of(job.dtype));
  dispatch_packs(job.dtype, job.channels, {job.source, job.x, job.out, pitch},
                 [&](auto zero, auto width) {
                   launch_gather<decltype(zero), decltype(width)::value>(context, job);
                 });
}

}  // namespace mmsparse::cuda
