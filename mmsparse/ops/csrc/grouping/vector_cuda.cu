// The steps of vector attention. A thread holds V channels, which share a repeat of the groups.
#include "grouping/jobs.h"
#include "grouping/quads.cuh"

namespace mmsparse::cuda {
namespace {

constexpr int kAtOnce = 4;  // edges that a thread of subtract_kernel has in flight

// A block covers kAtOnce * slots edges of `lanes` packs.
template <class T, int V>
__global__ void __launch_bounds__(kBlock) subtract_kernel(const SubtractJob job, int lanes) {
  using Sum = Accumulator<T>;
  const int slots = kBlock / lanes, slot = threadIdx.x / lanes, edges = job.queries * job.fan;
  const int c = (blockIdx.y * lanes + threadIdx.x % lanes) * V;
  if (slot >= slots || c >= job.channels) return;
  const int first = blockIdx.x * slots * kAtOnce + slot;
  Pack<T, V> own[kAtOnce] = {}, found[kAtOnce] = {};
  MMS_UNROLL
  for (int i = 0; i < kAtOnce; ++i) {
    const int edge = min(first + i * slots, edges - 1), source = job.idx[edge];
    if (job.subtracts)
      own[i] =
          load_pack<V>(static_cast<const T*>(job.own) + int64_t(edge / job.fan) * job.channels + c);
    if (in_range(source, job.sources))
      found[i] =
          load_pack<V>(static_cast<const T*>(job.source) + int64_t(source) * job.channels + c);
  }
  MMS_UNROLL
  for (int i = 0; i < kAtOnce; ++i) {
    const int64_t edge = first + i * slots;
    if (job.subtracts) {
      MMS_UNROLL
      for (int v = 0; v < V; ++v) found[i][v] = T(Sum(own[i][v]) - Sum(found[i][v]));
    }
    if (edge < edges) store_pack(static_cast<T*>(job.out) + edge * job.channels + c, found[i]);
  }
}

template <class T, int V>
__device__ __forceinline__ Pack<Accumulator<T>, V> message(const AggregateJob& job, int64_t edge,
                                                           int c) {
  const int source = job.idx[edge];
  auto sum = load_wide<T, V>(job.position, edge * job.channels + c);
  Pack<Accumulator<T>, V> value = {};
  if (in_range(source, job.sources))
    value = load_wide<T, V>(job.source, int64_t(source) * job.channels + c);
  MMS_UNROLL
  for (int v = 0; v < V; ++v) sum[v] += value[v];
  return sum;
}

// The weights of groups [g, g + V) of a query, as forward used them.
template <class T, int V>
struct Weights {
  using Sum = Accumulator<T>;
  const AggregateJob& job;
  int g;
  Pack<Sum, V> peak = {}, scale = {};

  __device__ __forceinline__ Weights(const AggregateJob& job, int64_t query, int g)
      : job(job), g(g) {
    if (!job.softmax) return;
    peak = load_wide<Sum, V>(job.statistics, query * job.groups + g);
    scale = load_wide<Sum, V>(job.statistics, (job.queries + query) * job.groups + g);
  }
  __device__ __forceinline__ Pack<Sum, V> of(int64_t edge) const {
    auto w = load_wide<T, V>(job.weight, edge * job.groups + g);
    MMS_UNROLL
    for (int v = 0; v < V; ++v) w[v] = job.softmax ? exponential(w[v] - peak[v]) * scale[v] : w[v];
    return w;
  }
};

template <class T, int V>
__global__ void __launch_bounds__(kBlock) aggregate_kernel(const AggregateJob job) {
  using Sum = Accumulator<T>;
  const int64_t item = item_index(), query = item / (job.channels / V);
  if (query >= job.queries) return;
  const int c = int(item * V - query * job.channels), g = c % job.groups;
  const int first = int(query) * job.fan, end = first + job.fan;
  Pack<Sum, V> peak, total = {}, sums = {};
  MMS_UNROLL
  for (int v = 0; v < V; ++v) peak[v] = -INFINITY;
  if (job.softmax) {
#pragma unroll 4
    for (int edge = first; edge < end; ++edge) {
      const auto w = load_wide<T, V>(job.weight, int64_t(edge) * job.groups + g);
      MMS_UNROLL
      for (int v = 0; v < V; ++v) peak[v] = max(peak[v], w[v]);
    }
  }
#pragma unroll 4
  for (int edge = first; edge < end; ++edge) {
    const auto w = load_wide<T, V>(job.weight, int64_t(edge) * job.groups + g);
    const auto found = message<T, V>(job, edge, c);
    MMS_UNROLL
    for (int v = 0; v < V; ++v) {
      const Sum weight = job.softmax ? exponential(w[v] - peak[v]) : w[v];
      total[v] += weight;
      sums[v] += weight * found[v];
    }
  }
  if (job.softmax) {
    MMS_UNROLL
    for (int v = 0; v < V; ++v) sums[v] *= total[v] = job.fan ? 1 / total[v] : 0;
    if (c == g) {
      store_narrow<Sum>(job.statistics, query * job.groups + g, peak);
      store_narrow<Sum>(job.statistics, (job.queries + query) * job.groups + g, total);
    }
  }
  store_narrow<T>(job.out, query * job.channels + c, sums);
}

// A team of `lanes` threads, a power of two, shares the repeats of V groups of one query.
template <class T, int V>
__global__ void __launch_bounds__(kBlock) edge_gradients_kernel(const AggregateJob job, int lanes) {
  using Sum = Accumulator<T>;
  const int lane = threadIdx.x & (lanes - 1), packs = job.groups / V;
  const int64_t team = item_index() >> (31 - __clz(lanes));
  const bool active = team < int64_t(job.queries) * packs;  // the others only join the shuffles
  const int64_t query = active ? team / packs : 0;
  const int g = active ? int(team - query * packs) * V : 0;
  const int first = int(query) * job.fan, channels = active ? job.channels : 0;
  const Weights<T, V> weights(job, query, g);
  // A thread reads back only what it wrote itself.
  const auto grad_weight = [&](int t) -> Pack<T, V>& {
    T* row = static_cast<T*>(job.grad_weight) + int64_t(first + t) * job.groups;
    return *reinterpret_cast<Pack<T, V>*>(row + g);
  };
  Pack<Sum, V> mean = {};
  for (int t = 0; t < job.fan; ++t) {
    const int64_t edge = first + t;
    const auto w = weights.of(edge);
    Pack<Sum, V> dot = {};
    for (int c = g + lane * job.groups; c < channels; c += lanes * job.groups) {
      auto grad = load_wide<T, V>(job.out, query * job.channels + c);
      const auto found = message<T, V>(job, edge, c);
      MMS_UNROLL
      for (int v = 0; v < V; ++v) dot[v] += grad[v] * found[v], grad[v] *= w[v];
      if (job.grad_position) store_narrow<T>(job.grad_position, edge * job.channels + c, grad);
    }
    for (int half = lanes / 2; half; half /= 2) {
      MMS_UNROLL
      for (int v = 0; v < V; ++v) dot[v] += __shfl_xor_sync(kAllLanes, dot[v], half);
    }
    MMS_UNROLL
    for (int v = 0; v < V; ++v) mean[v] += w[v] * Sum(T(dot[v]));  // as it is read back
    if (active && job.grad_weight && (t & (lanes - 1)) == lane) grad_weight(t) = narrowed<T>(dot);
  }
  if (!active || !job.softmax || !job.grad_weight) return;
  for (int t = lane; t < job.fan; t += lanes) {
    auto w = weights.of(first + t);
    const Pack<T, V> dot = grad_weight(t);
    MMS_UNROLL
    for (int v = 0; v < V; ++v) w[v] *= Sum(dot[v]) - mean[v];
    grad_weight(t) = narrowed<T>(w);
  }
}

template <class T, int V>
__global__ void __launch_bounds__(kBlock) source_gradient_kernel(const AggregateJob job) {
  const int64_t item = item_index(), source = item / (job.channels / V);
  if (source >= job.sources) return;
  const int c = int(item * V - source * job.channels), g = c % job.groups;
  const int end = job.edges.starts[source + 1];
  Pack<Accumulator<T>, V> sums = {};
#pragma unroll 4
  for (int position = job.edges.starts[source]; position < end; ++position) {
    const int edge = job.edges.order[position], query = edge / job.fan;
    const auto grad = load_wide<T, V>(job.out, int64_t(query) * job.channels + c);
    const auto w = Weights<T, V>(job, query, g).of(edge);
    MMS_UNROLL
    for (int v = 0; v < V; ++v) sums[v] += w[v] * grad[v];
  }
  store_narrow<T>(job.grad_source, source * job.channels + c, sums);
}

template <class Body>
void dispatch(const AggregateJob& job, Body body) {
  const auto statistics = reinterpret_cast<const void*>(uintptr_t(job.statistics) % 16 != 0);
  dispatch_quads(job.dtype, job.groups | job.channels,
                 {job.source, job.position, job.weight, statistics, job.out, job.grad_source,
                  job.grad_position, job.grad_weight},
                 body);
}

}  // namespace

void subtract_rows(const Context& context, const SubtractJob& job) {
  dispatch_packs(
      job.dtype, job.channels, {job.own, job.source, job.out}, [&](auto zero, auto width) {
        constexpr int V = decltype(width)::value;
        const int packs = job.channels / V, lanes = std::min(packs, kBlock);
        const dim3 grid(ceil_div(job.queries * job.fan, kBlock / lanes * kAtOnce),
                        ceil_div(packs, lanes));
        subtract_kernel<decltype(zero), V><<<grid, kBlock, 0, stream_of(context)>>>(job, lanes);
      });
}

void aggregate(const Context& context, const AggregateJob& job) {
  dispatch(job, [&](auto zero, auto width) {
    constexpr int V = decltype(width)::value;
    launch_items(context, aggregate_kernel<decltype(zero), V>,
                 int64_t(job.queries) * (job.channels / V), job);
  });
}

void aggregate_backward(const Context& context, const AggregateJob& job) {
  int lanes = 1;
  while (lanes < 32 && lanes * job.groups < job.channels) lanes *= 2;
  dispatch(job, [&](auto zero, auto width) {
    using T = decltype(zero);
    constexpr int V = decltype(width)::value;
    if (job.grad_position || job.grad_weight)
      launch_items(context, edge_gradients_kernel<T, V>,
                   int64_t(job.queries) * (job.groups / V) * lanes, job, lanes);
    if (job.grad_source)
      launch_items(context, source_gradient_kernel<T, V>, int64_t(job.sources) * (job.channels / V),
                   job);
  });
}

}  // namespace mmsparse::cuda
