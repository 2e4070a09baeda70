// A sweep is one launch over the pieces and, if it reduces, a small one that merges the pieces of
// long segments. A thread keeps the same V channels, so a segment's constants stay in registers.
#include "common/cuda.cuh"
#include "segment/sweeps.h"

namespace mmsparse::cuda {
namespace {

constexpr int kRowsAtOnce = 4;  // loads that a thread has in flight, for each tensor

struct ReadChannel {
  template <class Sum>
  MMS_INLINE Sum operator()(const ChannelVector& vector, int channel, Sum otherwise) const {
#ifdef __CUDA_ARCH__
    return read_channel(vector, channel, otherwise);
#else
    return otherwise;  // the host pass only has to compile
#endif
  }
};

// Merges the running values of `slots` threads that lie `lanes` apart into those of the first.
// Every thread of the block must call it.
template <class Op, int V>
__device__ __forceinline__ void merge_slots(typename Op::Sum (&a)[V], typename Op::Second (&b)[V],
                                            int slot, int slots, int lanes, bool active) {
  __shared__ typename Op::Sum shared_a[V][kBlock];
  __shared__ typename Op::Second shared_b[Op::kStates == 2 ? V : 1][kBlock];
  for (int half = slots > 1 ? 1 << (31 - __clz(slots - 1)) : 0; half; half /= 2) {
    if (active && slot >= half && slot < 2 * half) {
      MMS_UNROLL
      for (int v = 0; v < V; ++v) {
        shared_a[v][threadIdx.x] = a[v];
        if constexpr (Op::kStates == 2) shared_b[v][threadIdx.x] = b[v];
      }
    }
    __syncthreads();
    if (active && slot < half && slot + half < slots) {
      const int other = threadIdx.x + half * lanes;
      MMS_UNROLL
      for (int v = 0; v < V; ++v) {
        typename Op::Second other_b = 0;
        if constexpr (Op::kStates == 2) other_b = shared_b[v][other];
        Op::merge(a[v], b[v], shared_a[v][other], other_b);
      }
    }
  }
}

// Visits every `slots`th member of a piece, from position `first` on.
template <class Op, int V, class T = typename Op::T, class Sum = typename Op::Sum>
__device__ __forceinline__ void visit_members(const SweepJob& job, const Piece& piece, int first,
                                              int channel, Sum (&a)[V],
                                              typename Op::Second (&b)[V]) {
  int members[kRowsAtOnce], next[kRowsAtOnce];
  const auto fetch = [&](int position) {
    MMS_UNROLL
    for (int i = 0; i < kRowsAtOnce; ++i, position += job.slots)
      next[i] = position < piece.end ? job.order[position] : -1;
  };
  fetch(first);
  Constants<Sum> constants[V];
  MMS_UNROLL
  for (int v = 0; v < V; ++v) constants[v] = Op::constants(job, piece, channel + v, ReadChannel());
  for (int position = first; position < piece.end;) {
    Pack<T, V> x[kRowsAtOnce] = {}, y[kRowsAtOnce] = {};
    Sum weights[kRowsAtOnce] = {};
    MMS_UNROLL
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const int member = members[i] = next[i];
      if (!in_range(member, job.members)) continue;
      const int64_t row = Op::kWeighted ? member / job.fan : member;
      if (Op::kInputs)
        x[i] = load_pack<V>(static_cast<const T*>(job.x) + row * job.pitch + channel);
      if (Op::kInputs == 2)
        y[i] = load_pack<V>(static_cast<const T*>(job.y) + row * job.channels + channel);
      if (Op::kWeighted) weights[i] = static_cast<const Sum*>(job.weights)[member];
    }
    fetch(position += kRowsAtOnce * job.slots);
    MMS_UNROLL
    for (int i = 0; i < kRowsAtOnce; ++i) {
      if (!in_range(members[i], job.members)) continue;
      Pack<T, V> out;
      MMS_UNROLL
      for (int v = 0; v < V; ++v)
        out[v] = T(Op::visit(a[v], b[v], constants[v], Sum(x[i][v]),
                             Op::kWeighted ? weights[i] : Sum(y[i][v]), members[i]));
      if (Op::kWritesRows)
        store_pack(static_cast<T*>(job.out) + int64_t(members[i]) * job.channels + channel, out);
    }
  }
}

// A team of lanes * slots threads takes a piece, and a block holds as many teams as fit.
template <class Op, int V>
__global__ void __launch_bounds__(kBlock, 2) sweep_kernel(const SweepJob job) {
  using T = typename Op::T;
  const int team_size = job.lanes * job.slots, teams = kBlock / team_size;
  const int team = threadIdx.x / team_size, slot = threadIdx.x % team_size / job.lanes;
  const int channel = (blockIdx.y * job.lanes + threadIdx.x % job.lanes) * V;
  Piece piece;
  if (team < teams && channel < job.channels)
    piece = piece_of(job, int64_t(blockIdx.x) * teams + team);
  const bool active = in_range(piece.segment, job.count);
  typename Op::Sum a[V];
  typename Op::Second b[V];
  MMS_UNROLL
  for (int v = 0; v < V; ++v) Op::reset(a[v], b[v]);
  if (active && piece.begin + slot < piece.end) {
    visit_members<Op, V>(job, piece, piece.begin + slot, channel, a, b);
  } else if (Op::kWritesRows) {  // the rows in no segment
    for (int position = piece.begin + slot; position < piece.end; position += job.slots)
      store_pack(
          static_cast<T*>(job.out) + int64_t(job.member_at(position)) * job.channels + channel,
          Pack<T, V>{});
  }
  if constexpr (Op::kStates > 0) {
    merge_slots<Op, V>(a, b, slot, job.slots, job.lanes, active);
    if (!active || slot) return;
    if (!piece.whole()) {
      const Partial<Op> partial(job, piece, (piece.begin - piece.start) / job.span);
      MMS_UNROLL
      for (int v = 0; v < V; ++v) {
        partial.a[channel + v] = a[v];
        if (Op::kStates == 2) partial.b[channel + v] = b[v];
      }
      return;
    }
    Pack<T, V> result;
    MMS_UNROLL
    for (int v = 0; v < V; ++v) result[v] = T(Op::finish(job, piece, channel + v, a[v], b[v]));
    const int64_t cell = Op::cell(job, piece, channel);
    if (Op::kHasResult) store_pack(static_cast<T*>(job.result) + cell, result);
    if constexpr (Op::kRanks) {
      Pack<int, V> winners;
      MMS_UNROLL
      for (int v = 0; v < V; ++v) winners[v] = b[v];
      if (job.winners) store_pack(job.winners + cell, winners);
    }
  }
}

// A block merges `lanes` channels, a power of two, of one segment.
template <class Op>
__global__ void __launch_bounds__(kBlock) merge_kernel(const SweepJob job, int lanes) {
  const Piece piece = segment_to_merge(job, blockIdx.x);
  if (!piece.exists()) return;
  const int slot = threadIdx.x / lanes, slots = kBlock / lanes;
  const int channel = blockIdx.y * lanes + threadIdx.x % lanes;
  const bool active = channel < job.channels;
  const int pieces = active ? (piece.size - 1) / job.span + 1 : 0;
  typename Op::Sum a[1];
  typename Op::Second b[1];
  Op::reset(a[0], b[0]);
#pragma unroll 8
  for (int index = slot; index < pieces; index += slots) {
    const Partial<Op> partial(job, piece, index);
    Op::merge(a[0], b[0], partial.a[channel], Op::kStates == 2 ? partial.b[channel] : 0);
  }
  merge_slots<Op, 1>(a, b, slot, slots, lanes, active);
  if (active && !slot) store_result<Op>(job, piece, channel, a[0], b[0]);
}

template <class Op, int V>
void launch_sweep(const Context& context, SweepJob job) {
  job.lanes = std::min(job.channels / V, kBlock);
  job.slots = std::min(job.slots, kBlock / job.lanes);
  const int64_t tasks = int64_t(job.count) + 1 + job.chunks;
  const dim3 grid(ceil_div(tasks, kBlock / (job.lanes * job.slots)),
                  ceil_div(job.channels / V, job.lanes));
  sweep_kernel<Op, V><<<grid, kBlock, 0, stream_of(context)>>>(job);
  if constexpr (Op::kStates > 0) {
    const int merges = merge_tasks(job);
    if (job.chunks < 2 || !merges) return;
    int lanes = 8;
    while (lanes < std::min(job.channels, kBlock) && merges * ceil_div(job.channels, lanes) > 1024)
      lanes *= 2;
    merge_kernel<Op>
        <<<dim3(merges, ceil_div(job.channels, lanes)), kBlock, 0, stream_of(context)>>>(job,
                                                                                         lanes);
  }
}

}  // namespace

void sweep_segments(const Context& context, const SweepJob& job) {
  const auto pitch = reinterpret_cast<const void*>(job.pitch * size_of(job.dtype));
  dispatch_packs(job.dtype, job.channels, {job.x, job.y, job.out, job.result, job.winners, pitch},
                 [&](auto zero, auto width) {
                   using Width = decltype(width);
                   dispatch_sweep<decltype(zero)>(job.sweep, [&](auto op) {
                     launch_sweep<decltype(op), Width::value>(context, job);
                   });
                 });
}

}  // namespace mmsparse::cuda
