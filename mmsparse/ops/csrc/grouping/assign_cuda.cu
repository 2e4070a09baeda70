// The result and the gradient of the scores go by edge: the edges of a centre share a block, so its
// matrix comes from L1. The gradients of the features go by point, and are summed in registers.
#include "grouping/jobs.h"
#include "grouping/quads.cuh"

namespace mmsparse::cuda {
namespace {

constexpr int kTeam = 8;  // threads of an edge
constexpr int kEdges = kBlock / kTeam;
constexpr int kAtOnce = 4;  // the matrices of a thread that goes by point, and its edges in flight

// An edge's matrix of point_features less that of center_features.
template <class T, int V>
struct Difference {
  const T *own, *centre;  // null if absent

  __device__ __forceinline__ Difference(const AssignJob& job, int edge) {
    const int64_t size = int64_t(job.matrices) * job.channels;
    const int source = edge < job.edges() ? job.source_of(edge) : -1;
    const int first = source < 0 ? -1 : job.centre_of(edge);
    own = source < 0 ? nullptr : static_cast<const T*>(job.points) + source * size;
    centre = first < 0 ? nullptr : static_cast<const T*>(job.centre_points) + first * size;
  }
  __device__ __forceinline__ Pack<Accumulator<T>, V> at(int64_t offset) const {
    auto values = load_wide<T, V>(own, offset);
    const auto other = load_wide<T, V>(centre ? centre : own, offset);
    MMS_UNROLL
    for (int v = 0; v < V; ++v) values[v] -= centre ? other[v] : 0;
    return values;
  }
};

// A block takes kEdges edges and kTeam * V channels, and transposes them in shared memory.
template <class T, int V>
__global__ void __launch_bounds__(kBlock) forward_kernel(const AssignJob job) {
  using Sum = Accumulator<T>;
  __shared__ Sum tile[kTeam * V][kEdges + 1];
  const int slot = threadIdx.x / kTeam, lane = threadIdx.x % kTeam;
  const int first_edge = blockIdx.x * kEdges, first_channel = blockIdx.y * kTeam * V;
  const Difference<T, V> difference(job, first_edge + slot);
  Sum sums[V] = {};
  if (difference.own && first_channel + lane * V < job.channels) {
    const T* scores = static_cast<const T*>(job.scores) + int64_t(first_edge + slot) * job.matrices;
    int64_t offset = first_channel + lane * V;
#pragma unroll 4
    for (int m = 0; m < job.matrices; ++m, offset += job.channels) {
      const Sum score = Sum(scores[m]);
      const auto values = difference.at(offset);
      MMS_UNROLL
      for (int v = 0; v < V; ++v) sums[v] += score * values[v];
    }
  }
  MMS_UNROLL
  for (int v = 0; v < V; ++v) tile[lane * V + v][slot] = sums[v];
  __syncthreads();
  const int edge = first_edge + threadIdx.x % kEdges, length = job.centres * job.fan;
  if (edge >= job.edges()) return;
  T* out =
      static_cast<T*>(job.out) + int64_t(edge / length) * job.channels * length + edge % length;
  MMS_UNROLL
  for (int v = 0; v < V; ++v) {
    const int c = v * kTeam + threadIdx.x / kEdges;
    if (first_channel + c < job.channels)
      out[int64_t(first_channel + c) * length] = T(tile[c][threadIdx.x % kEdges]);
  }
}

// A team takes kTeam matrices of an edge, and each of its threads ends with the sum for one.
template <class T, int V>
__global__ void __launch_bounds__(kBlock, sizeof(T) < 8 ? 4 : 2)
    scores_kernel(const AssignJob job) {
  using Sum = Accumulator<T>;
  const int edge = blockIdx.x * kEdges + threadIdx.x / kTeam, lane = threadIdx.x % kTeam;
  const int first = blockIdx.y * kTeam;
  const Difference<T, V> difference(job, edge);
  Sum dots[kTeam] = {};
  for (int c = lane * V; difference.own && c < job.channels; c += kTeam * V) {
    const auto grad = load_wide<T, V>(job.grad_rows, int64_t(edge) * job.pitch + c);
    MMS_UNROLL
    for (int i = 0; i < kTeam; ++i) {
      const auto values =
          difference.at(int64_t(min(first + i, job.matrices - 1)) * job.channels + c);
      MMS_UNROLL
      for (int v = 0; v < V; ++v) dots[i] += grad[v] * values[v];
    }
  }
  MMS_UNROLL
  for (int half = kTeam / 2; half; half /= 2) {
    const bool upper = lane & half;
    MMS_UNROLL
    for (int i = 0; i < kTeam / 2; ++i)
      if (i < half)
        dots[i] = (upper ? dots[i + half] : dots[i]) +
                  __shfl_xor_sync(kAllLanes, upper ? dots[i] : dots[i + half], half);
  }
  if (edge < job.edges() && first + lane < job.matrices)
    static_cast<T*>(job.grad_scores)[int64_t(edge) * job.matrices + first + lane] = T(dots[0]);
}

// A thread takes kAtOnce matrices and V channels of one of the segments [begin, end).
template <class T, int V>
__global__ void __launch_bounds__(kBlock) features_kernel(const AssignJob job, int begin, int end) {
  using Sum = Accumulator<T>;
  const int packs = job.channels / V, parts = ceil_div(job.matrices, kAtOnce) * packs;
  const int64_t item = item_index(), segment = begin + item / parts;
  if (segment >= end) return;
  const int part = item % parts, first = part / packs * kAtOnce, c = part % packs * V;
  const int points = job.batch * job.sources;
  const bool centres = segment >= points;
  Pack<Sum, V> sums[kAtOnce] = {};
  // Adds `count` edges. Those past the last repeat it, so that the loads need no branch.
  const auto add = [&](int count, auto edge_at) {
    for (int done = 0; done < count; done += kAtOnce) {
      Pack<Sum, V> grads[kAtOnce];
      Sum scores[kAtOnce][kAtOnce];
      bool present[kAtOnce];
      MMS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int64_t edge = edge_at(min(done + i, count - 1));
        present[i] = done + i < count && (!centres || job.grouping.ids[edge] >= 0);
        grads[i] = load_wide<T, V>(job.grad_rows, edge * job.pitch + c);
        const T* own = static_cast<const T*>(job.scores) + edge * job.matrices;
        MMS_UNROLL
        for (int m = 0; m < kAtOnce; ++m) scores[i][m] = Sum(own[min(first + m, job.matrices - 1)]);
      }
      MMS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        MMS_UNROLL
        for (int m = 0; m < kAtOnce; ++m) {
          MMS_UNROLL
          for (int v = 0; v < V; ++v)
            sums[m][v] = present[i] ? sums[m][v] + scores[i][m] * grads[i][v] : sums[m][v];
        }
      }
    }
  };
  const int start = job.grouping.starts[segment],
            members = job.grouping.starts[segment + 1] - start;
  const int* order = job.grouping.order + start;
  if (!centres) add(members, [&](int i) { return order[i]; });
  for (int member = 0; centres && member < members; ++member) {
    const int edge = (order[member] - job.edges()) * job.fan;
    add(job.fan, [&](int i) { return edge + i; });
  }
  const int64_t row = (segment - (centres ? points : 0)) * job.matrices + first;
  MMS_UNROLL
  for (int m = 0; m < kAtOnce; ++m) {
    MMS_UNROLL
    for (int v = 0; v < V; ++v) sums[m][v] = centres ? 0 - sums[m][v] : sums[m][v];
    if (first + m < job.matrices)
      store_narrow<T>(centres ? job.grad_centres : job.grad_points, (row + m) * job.channels + c,
                      sums[m]);
  }
}

__global__ void segments_kernel(const AssignJob job, int* ids) {
  const int member = item_index();
  if (member < job.grouping.members) ids[member] = job.segment_of(member);
}

}  // namespace

void assign_scores(const Context& context, const AssignJob& job) {
  dispatch_quads(
      job.dtype, job.channels, {job.points, job.centre_points}, [&](auto zero, auto width) {
        constexpr int V = decltype(width)::value;
        const dim3 grid(ceil_div(job.edges(), kEdges), ceil_div(job.channels, kTeam * V));
        forward_kernel<decltype(zero), V><<<grid, kBlock, 0, stream_of(context)>>>(job);
      });
}

void assign_segments(const Context& context, const AssignJob& job, int* ids) {
  launch_items(context, segments_kernel, job.grouping.members, job, ids);
}

void assign_scores_backward(const Context& context, const AssignJob& job) {
  const int points = job.batch * job.sources;
  const int begin = job.grad_points ? 0 : points, end = job.grad_centres ? 2 * points : points;
  const auto launch = [&](auto zero, auto width) {
    using T = decltype(zero);
    constexpr int V = decltype(width)::value;
    const dim3 grid(ceil_div(job.edges(), kEdges), ceil_div(job.matrices, kTeam));
    if (job.grad_scores) scores_kernel<T, V><<<grid, kBlock, 0, stream_of(context)>>>(job);
    launch_items(context, features_kernel<T, V>,
                 (end - begin) * ceil_div(job.matrices, kAtOnce) * (job.channels / V), job, begin,
                 end);
  };
  dispatch_quads(job.dtype, job.channels,
                 {job.points, job.centre_points, job.grad_points, job.grad_centres}, launch);
}

}  // namespace mmsparse::cuda
