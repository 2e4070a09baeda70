// A thread holds kRowPack channels of one column, so that a warp's accesses run along the columns.
#include "common/cuda.cuh"
#include "grouping/jobs.h"

namespace mmsparse::cuda {
namespace {

template <class... Parameters, class... Arguments>
void launch_columns(const Context& context, void (*kernel)(ColumnJob, Parameters...), int items,
                    const ColumnJob& job, Arguments... arguments) {
  const dim3 grid(ceil_div(items, kBlock), ceil_div(job.channels, kRowPack));
  kernel<<<grid, kBlock, 0, stream_of(context)>>>(job, arguments...);
}

__device__ __forceinline__ int first_channel() { return blockIdx.y * kRowPack; }

// This thread's channels of one item of a (groups, channels, length) tensor.
template <class T>
struct Column {
  T* first;
  int64_t step;
  int count;

  __device__ __forceinline__ Column(void* data, int channels, int length, int group, int q,
                                    int channel)
      : first(static_cast<T*>(data) + (int64_t(group) * channels + channel) * length + q),
        step(length),
        count(channels - channel) {}

  __device__ __forceinline__ Pack<T, kRowPack> load() const {
    Pack<T, kRowPack> pack = {};
    MMS_UNROLL
    for (int c = 0; c < kRowPack; ++c)
      if (c < count) pack[c] = first[c * step];
    return pack;
  }
  __device__ __forceinline__ void store(const Pack<T, kRowPack>& pack) const {
    MMS_UNROLL
    for (int c = 0; c < kRowPack; ++c)
      if (c < count) first[c * step] = pack[c];
  }
};

template <class T>
__device__ __forceinline__ Column<T> edge_column(const ColumnJob& job, int item, int channel) {
  return {job.columns, job.channels, job.length, item / job.length, item % job.length, channel};
}

// Stacked features are one group a point, of length 1.
template <class T>
__device__ __forceinline__ Column<T> point_column(const ColumnJob& job, int cloud, int row) {
  return {job.features,
          job.channels,
          job.stacked ? 1 : job.sources,
          job.stacked ? row : cloud,
          job.stacked ? 0 : row - cloud * job.sources,
          first_channel()};
}

template <class T>
__global__ void __launch_bounds__(kBlock) gather_kernel(const ColumnJob job) {
  using Sum = Accumulator<T>;
  const int item = item_index(), group = item / job.length;
  if (group >= job.groups) return;
  const Span cloud = job.cloud_of(group);
  Pack<T, kRowPack> out = {};
  if (job.weighted) {
    Sum sums[kRowPack] = {};
    for (int cell = item * job.fan; cell < (item + 1) * job.fan; ++cell) {
      const int row = cloud.row_of(job.ids[cell]);
      if (row < 0) continue;
      const Sum weight = static_cast<const Sum*>(job.weights)[cell];
      const Pack<T, kRowPack> found = point_column<T>(job, group, row).load();
      MMS_UNROLL
      for (int c = 0; c < kRowPack; ++c) sums[c] += weight * Sum(found[c]);
    }
    MMS_UNROLL
    for (int c = 0; c < kRowPack; ++c) out[c] = T(sums[c]);
  } else if (const int row = cloud.row_of(job.ids[item]); row >= 0) {
    out = point_column<T>(job, group, row).load();
  }
  edge_column<T>(job, item, first_channel()).store(out);
}

// A block transposes kTileEdges edges of kTileChannels channels in shared memory.
constexpr int kTileEdges = 64, kTileChannels = kBlock / kTileEdges * kRowPack;

template <class T>
__global__ void __launch_bounds__(kBlock) edge_rows_kernel(const ColumnJob job, T* rows) {
  __shared__ Accumulator<T> tile[kTileChannels][kTileEdges + 1];
  const int first_edge = blockIdx.x * kTileEdges, first = blockIdx.y * kTileChannels;
  const int edges = job.groups * job.length, slot = threadIdx.x % kTileEdges;
  const int edge = min(first_edge + slot, edges - 1), own = threadIdx.x / kTileEdges * kRowPack;
  const Pack<T, kRowPack> column = edge_column<T>(job, edge, first + own).load();
  MMS_UNROLL
  for (int c = 0; c < kRowPack; ++c) tile[own + c][slot] = Accumulator<T>(column[c]);
  __syncthreads();
  constexpr int kQuads = kTileChannels / 4;
  const int c = threadIdx.x % kQuads * 4;
  const int64_t pitch = round_up(job.channels, kRowPack);
  for (int row = threadIdx.x / kQuads; row < kTileEdges; row += kBlock / kQuads) {
    Pack<T, 4> quad;
    MMS_UNROLL
    for (int v = 0; v < 4; ++v) quad[v] = T(tile[c + v][row]);
    if (first_edge + row < edges && first + c < pitch)
      store_pack(rows + (first_edge + row) * pitch + first + c, quad);
  }
}

template <class T>
__global__ void __launch_bounds__(kBlock)
    point_columns_kernel(const ColumnJob job, const T* rows, int points) {
  const int row = item_index();
  if (row < points)
    point_column<T>(job, row / job.sources, row)
        .store(
            load_pack<kRowPack>(rows + row * round_up(job.channels, kRowPack) + first_channel()));
}

__global__ void edge_sources_kernel(const ColumnJob job, int* ids) {
  const int cell = item_index(), group = cell / (job.length * job.fan);
  if (group < job.groups) ids[cell] = job.cloud_of(group).row_of(job.ids[cell]);
}

}  // namespace

void gather_columns(const Context& context, const ColumnJob& job) {
  dispatch_floating(job.dtype, [&](auto zero) {
    launch_columns(context, gather_kernel<decltype(zero)>, job.groups * job.length, job);
  });
}

void edge_rows(const Context& context, const ColumnJob& job, void* rows) {
  dispatch_floating(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    const dim3 grid(ceil_div(job.groups * job.length, kTileEdges),
                    ceil_div(job.channels, kTileChannels));
    edge_rows_kernel<<<grid, kBlock, 0, stream_of(context)>>>(job, static_cast<T*>(rows));
  });
}

void point_columns(const Context& context, const ColumnJob& job, const void* rows) {
  const int points = job.stacked ? job.sources : job.groups * job.sources;
  dispatch_floating(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_columns(context, point_columns_kernel<T>, points, job, static_cast<const T*>(rows),
                   points);
  });
}

void edge_sources(const Context& context, const ColumnJob& job, int* ids) {
  launch_items(context, edge_sources_kernel, job.groups * job.length * job.fan, job, ids);
}

}  // namespace mmsparse::cuda
