// The kernels that work in row order: gathers, corner lookups, and the sort into segments.
#include "common/cuda.cuh"
#include "common/primitives.h"
#include "coords/coords.h"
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

__global__ void keys_kernel(const Grouping job, uint32_t* keys, int* identity) {
  const int member = item_index();
  if (member < job.members) keys[member] = job.segment_of(member), identity[member] = member;
}

__global__ void starts_kernel(const Grouping job, const uint32_t* sorted_keys) {
  const int segment = item_index();
  if (segment > job.count + 1) return;
  int low = 0;
  for (int high = job.members; low < high;) {
    const int middle = low + (high - low) / 2;
    if (sorted_keys[middle] < uint32_t(segment))
      low = middle + 1;
    else
      high = middle;
  }
  job.starts[segment] = low;
}

template <class T, int W>
__global__ void corner_kernel(const CornerJob job) {
  if (item_index() >> job.axes() < job.count) job.find<T, W>(item_index());
}

// The keys, the sorted keys and the identity each take this many words of the workspace.
int64_t padded_members(const Grouping& job) { return round_up(job.members, 64); }

}  // namespace

void gather_rows(const Context& context, const GatherJob& job) {
  const auto pitch = reinterpret_cast<const void*>(job.pitch * size_of(job.dtype));
  dispatch_packs(job.dtype, job.channels, {job.source, job.x, job.out, pitch},
                 [&](auto zero, auto width) {
                   launch_gather<decltype(zero), decltype(width)::value>(context, job);
                 });
}

int64_t segment_workspace_bytes(const Grouping& job) {
  return 12 * padded_members(job) + sort_workspace_bytes(job.members);
}

void group_segments(const Context& context, const Grouping& job, void* workspace) {
  const int64_t words = padded_members(job);
  uint32_t *keys = static_cast<uint32_t*>(workspace), *sorted_keys = keys + words;
  int* identity = reinterpret_cast<int*>(sorted_keys + words);
  launch_items(context, keys_kernel, job.members, job, keys, identity);
  if (job.members)
    sort_pairs(context, keys, identity, sorted_keys, job.order, job.members,
               32 - __builtin_clz(job.count | 1), identity + words);
  launch_items(context, starts_kernel, job.count + 2, job, sorted_keys);
}

void corner_table(const Context& context, const CornerJob& job) {
  dispatch_columns(job.sites.columns, [&](auto width) {
    constexpr int W = decltype(width)::value;
    launch_items(context, job.wide ? corner_kernel<double, W> : corner_kernel<float, W>,
                 int64_t(job.count) << job.axes(), job);
  });
}

}  // namespace mmsparse::cuda
