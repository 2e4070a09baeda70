// A block serves one head, whose tables it keeps in shared memory. A warp takes a row, and teams of
// its lanes take the row's pairs, with four channels to a lane.
//
// A table's gradient is the sum over rows of (the row's weights summed by bin) x (the row). Warps
// fill those histograms for a tile of rows, then the block multiplies them out into its own partial
// sum. No floats are added atomically, so results repeat bit for bit.
#include <cfloat>

#include "attention/attention.h"
#include "common/cuda.cuh"

namespace mmsparse::cuda {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / 32, kTileRows = PairJob::kTileRows;
constexpr int kUsualChannels = 16;

struct Layout {
  int team;            // lanes that share a pair: 4, 8, 16 or 32
  bool aligned;        // whether four channels can be moved at once
  bool stages;         // whether the tables fit shared memory
  int table_start[3];  // there, after the histograms
};

template <class Sum>
using Quad = Pack<Sum, 4>;

template <class Sum>
__device__ __forceinline__ void add_scaled(Quad<Sum>& sum, Sum weight, const Quad<Sum>& x) {
  MMS_UNROLL
  for (int i = 0; i < 4; ++i) sum[i] += weight * x[i];
}
template <class Sum>
__device__ __forceinline__ Quad<Sum> scaled(Quad<Sum> x, Sum scale) {
  MMS_UNROLL
  for (int i = 0; i < 4; ++i) x[i] *= scale;
  return x;
}
template <class Sum>
__device__ __forceinline__ Sum dot(const Quad<Sum>& x, const Quad<Sum>& y) {
  return x[0] * y[0] + x[1] * y[1] + x[2] * y[2] + x[3] * y[3];
}

// kUsual fixes the commonest case when compiling: aligned heads of 16, and all in shared memory.
template <class T, PairStep kStep, bool kUsual>
struct Walker {
  using Sum = Accumulator<T>;
  using Q = Quad<Sum>;
  static constexpr bool kDot = kStep == PairStep::Dot, kSum = kStep == PairStep::Sum;
  static constexpr bool kAttend = kStep == PairStep::Attend;
  static constexpr bool kByQuery = kStep == PairStep::QueryGrad,
                        kByKey = kStep == PairStep::KeyGrad;
  static constexpr bool kGrad = kByQuery || kByKey;
  static constexpr int kSums = kByQuery ? 2 : 1;  // where the job has any

  const PairJob& job;
  const Layout& layout;
  const int head;
  const Sum* tables[3];

  struct Features {
    Q q, k, v, grad;
  };
  // One lane's share of a pair's score and of its probability's gradient, and their factors.
  struct Terms {
    Sum score, slope;
    Q own_factor, value;
  };

  __device__ __forceinline__ int channels() const { return kUsual ? kUsualChannels : job.channels; }
  __device__ __forceinline__ int width() const { return kUsual ? kUsualChannels : job.width; }
  __device__ __forceinline__ int team() const { return kUsual ? kUsualChannels / 4 : layout.team; }
  __device__ __forceinline__ bool aligned() const { return kUsual || layout.aligned; }
  __device__ __forceinline__ int64_t cell(int row) const { return int64_t(row) * job.heads + head; }

  // Zeros for row -1, and past the last channel.
  __device__ __forceinline__ Q load(const void* data, int row, int channel) const {
    Pack<T, 4> found = {};
    if (row >= 0 && channel < channels()) {
      const T* from = static_cast<const T*>(data) + cell(row) * channels() + channel;
      if (aligned()) {
        found = load_pack<4>(from);
      } else {
        MMS_UNROLL
        for (int i = 0; i < 4; ++i)
          if (channel + i < channels()) found[i] = from[i];
      }
    }
    return {Sum(found[0]), Sum(found[1]), Sum(found[2]), Sum(found[3])};
  }

  // Adds up the warp's teams, and stores that.
  __device__ __forceinline__ void store_total(void* data, int row, int channel, Q sum) const {
    for (int apart = team(); apart < 32; apart *= 2) {
      MMS_UNROLL
      for (int i = 0; i < 4; ++i) sum[i] += __shfl_xor_sync(kAllLanes, sum[i], apart);
    }
    if (threadIdx.x % 32 >= team() || channel >= channels()) return;
    T* to = static_cast<T*>(data) + cell(row) * channels() + channel;
    if (aligned()) return store_pack<4>(to, {T(sum[0]), T(sum[1]), T(sum[2]), T(sum[3])});
    MMS_UNROLL
    for (int i = 0; i < 4; ++i)
      if (channel + i < channels()) to[i] = T(sum[i]);
  }

  __device__ __forceinline__ Sum team_total(Sum x) const {
    x += __shfl_xor_sync(kAllLanes, x, 1);
    x += __shfl_xor_sync(kAllLanes, x, 2);
#pragma unroll 1
    for (int apart = 4; apart < team(); apart *= 2) x += __shfl_xor_sync(kAllLanes, x, apart);
    return x;
  }

  // Loads what belongs to the pair's query, or to its key.
  __device__ __forceinline__ void load_end(Features& x, bool query, int row, int channel) const {
    if (query) {
      if (!kSum) x.q = load(job.q, row, channel);
      if (kGrad) x.grad = load(job.grad, row, channel);
    } else {
      if ((kDot || kSum) && !job.has_partner) row = -1;
      if (!kSum) x.k = load(job.k, row, channel);
      if (!kDot) x.v = load(job.v, row, channel);
    }
  }

  // x + R(table).
  __device__ __forceinline__ Q with_position(Q x, int role, const PairWalk::Pair& pair,
                                             int channel) const {
    if (!job.tables[role]) return x;
    const Sum* table = tables[role] + (channel < width() ? channel : 0);
    MMS_UNROLL
    for (int axis = 0; axis < 3; ++axis)
      add_scaled(x, Sum(1), load_pack<4>(table + pair.bins[axis] * width()));
    return x;
  }

  __device__ __forceinline__ Terms terms(const Features& x, const PairWalk::Pair& pair,
                                         int channel) const {
    Terms found = {};
    const Sum scale = Sum(job.scale);
    if (kByKey) {
      found.own_factor = with_position(scaled(x.q, scale), kK, pair, channel);
      found.score =
          dot(x.k, found.own_factor) + scale * dot(x.q, with_position({}, kQ, pair, channel));
    } else if (!kSum) {
      found.own_factor = with_position(!kDot || job.has_product ? x.k : Q{}, kQ, pair, channel);
      found.score =
          scale * dot(x.q, found.own_factor) + dot(x.k, with_position({}, kK, pair, channel));
    }
    if (!kDot) found.value = with_position(x.v, kV, pair, channel);
    if (kGrad) found.slope = dot(x.grad, found.value);
    return found;
  }

  // Teams take turns, since their bins may coincide. Lanes 0 to 2 of each take the axes.
  __device__ __forceinline__ void count_in(Sum* histogram, const PairWalk::Pair& pair, Sum first,
                                           Sum second) const {
    const int lane = threadIdx.x % 32, axis = lane & (team() - 1);
    const int bin = axis == 0 ? pair.bins[0] : axis == 1 ? pair.bins[1] : pair.bins[2];
    auto* sums = reinterpret_cast<Pack<Sum, kSums>*>(histogram) + bin;
    const int own_turn = axis < 3 && pair.partner >= 0 ? lane - axis : -1;
    for (int turn = 0; turn < 32; turn += team()) {
      if (turn == own_turn) {
        Pack<Sum, kSums> sum = *sums;
        sum[0] += first;
        if (kSums == 2) sum[kSums - 1] += second;
        *sums = sum;
      }
      __syncwarp();
    }
  }

  // Computes the 4 * team channels of the row's results from `base` on.
  __device__ __forceinline__ void walk(int row, int base, Sum* histogram) const {
    const int lane = threadIdx.x % 32, span = 4 * team(), teams = 32 / team();
    const int own_team = lane / team(), first_channel = 4 * (lane & (team() - 1));
    const int channel = base + first_channel;
    const int begin = job.walk.start_of(row), end = job.walk.start_of(row + 1);
    Features x = {};
    load_end(x, !kByKey, row, channel);

    Sum top = sizeof(Sum) == 4 ? -FLT_MAX : -DBL_MAX, total = 0, log_sum = 0, delta = 0;
    if (kByQuery) {
      log_sum = static_cast<const Sum*>(job.log_sums)[cell(row)];
#pragma unroll 1
      for (int c = first_channel; c < channels(); c += span)
        delta += dot(load(job.grad, row, c), load(job.out, row, c));
      delta = team_total(delta);
      if (lane == 0) static_cast<Sum*>(job.deltas)[cell(row)] = delta;
    }

    Q sum = {}, value_sum = {};
    for (int batch = begin; batch < end; batch += 32) {
      const PairWalk::Pair held =
          batch + lane < end ? job.walk.at(batch + lane) : PairWalk::Pair{0, -1};
#pragma unroll 1
      for (int next = 0; next < min(end - batch, 32); next += teams) {
        const auto take = [&](int value) { return __shfl_sync(kAllLanes, value, next + own_team); };
        const PairWalk::Pair pair{kDot || kSum ? take(held.number) : 0,
                                  take(held.partner),
                                  {take(held.bins[0]), take(held.bins[1]), take(held.bins[2])}};
        const bool live = pair.partner >= 0;

        // A head that is wider than a warp's reach still needs its whole dot products.
        Sum score = 0, slope = 0;
        if (!kSum && channels() > span) {
#pragma unroll 1
          for (int c = first_channel; c < channels(); c += span) {
            if (c == channel) continue;
            Features rest = {};
            load_end(rest, !kByKey, row, c);
            load_end(rest, kByKey, pair.partner, c);
            const Terms more = terms(rest, pair, c);
            score += more.score, slope += more.slope;
          }
        }

        Sum weight = 0;
        if (kSum && live) weight = Sum(static_cast<const T*>(job.weights)[cell(pair.number)]);
        if (kByKey && live) {
          log_sum = static_cast<const Sum*>(job.log_sums)[cell(pair.partner)];
          delta = static_cast<const Sum*>(job.deltas)[cell(pair.partner)];
        }
        load_end(x, kByKey, pair.partner, channel);
        const Terms found = terms(x, pair, channel);
        if (!kSum) score = team_total(score + found.score);
        if (kGrad) slope = team_total(slope + found.slope);

        if (kDot && live && first_channel == 0)
          static_cast<T*>(job.weights)[cell(pair.number)] = T(score);
        if (kSum && live) add_scaled(sum, weight, found.value);
        if (kAttend && live) {
          const Sum higher = max(top, score), kept = exponential(top - higher);
          weight = exponential(score - higher);
          top = higher;
          total = total * kept + weight;
          sum = scaled(sum, kept);
          add_scaled(sum, weight, found.value);
        }
        if (kGrad && live) {
          weight = exponential(score - log_sum);
          slope = weight * (slope - delta);
          add_scaled(sum, slope, found.own_factor);
          if (kByKey) add_scaled(value_sum, weight, x.grad);
        }
        if ((kSum || kGrad) && job.sums && base == 0)
          count_in(histogram, pair, kSum ? weight : slope, weight);
      }
    }

    if (kAttend) {
      Sum highest = top;
      for (int apart = team(); apart < 32; apart *= 2)
        highest = max(highest, __shfl_xor_sync(kAllLanes, highest, apart));
      const Sum kept = exponential(top - highest);
      total *= kept;
      for (int apart = team(); apart < 32; apart *= 2)
        total += __shfl_xor_sync(kAllLanes, total, apart);
      sum = scaled(sum, total == 0 ? 0 : kept / total);
      if (lane == 0) static_cast<Sum*>(job.log_sums)[cell(row)] = highest + log(total);
    }
    if ((kAttend || kSum) && job.has_out) store_total(job.out, row, channel, sum);
    if (kGrad) store_total(job.grad_own, row, channel, scaled(sum, Sum(kByKey ? 1 : job.scale)));
    if (kByKey) store_total(job.grad_v, row, channel, value_sum);
  }

  // Adds histograms x rows to the block's partial sums. A thread takes four entries by four
  // channels.
  __device__ __forceinline__ void multiply_out(const Sum* histograms, int first_row, int rows,
                                               int part, bool fresh) const {
    const int quads = width() / 4, size = job.histogram_size();
    for (int item = threadIdx.x; item < size / 4 * quads; item += kThreads) {
      const int entry = item / quads * 4, channel = item % quads * 4;
      Q sums[4] = {};
#pragma unroll 2
      for (int slot = 0; slot < rows; ++slot) {
        const Q weights = load_pack<4>(histograms + int64_t(slot) * size + entry);
        const Q first = load(kSum ? job.grad : kByKey ? job.k : job.q, first_row + slot, channel);
        const Q second = kByQuery ? load(job.grad, first_row + slot, channel) : first;
        MMS_UNROLL
        for (int i = 0; i < 4; ++i) add_scaled(sums[i], weights[i], i % kSums ? second : first);
      }
      MMS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int bin = (entry + i) / kSums;
        if (bin >= 3 * job.walk.length) break;
        Q* partial =
            reinterpret_cast<Q*>(job.partial<Sum>(part, i % kSums, head) + bin * width() + channel);
        Q sum = fresh ? Q{} : *partial;
        add_scaled(sum, Sum(kByQuery && i % 2 == 0 ? job.scale : 1), sums[i]);
        *partial = sum;
      }
    }
  }
};

template <class T, PairStep kStep, bool kUsual>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2)
    walk_kernel(const __grid_constant__ PairJob job, const __grid_constant__ Layout layout) {
  using Sum = Accumulator<T>;
  extern __shared__ uint4 shared_words[];
  __shared__ int next_slot;
  Sum* shared = reinterpret_cast<Sum*>(shared_words);
  const int head = blockIdx.x % job.heads, part = blockIdx.x / job.heads;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;

  Walker<T, kStep, kUsual> walker{job, layout, head};
  MMS_UNROLL
  for (int role = 0; role < 3; ++role) {
    const Sum* table = job.packed_table<Sum>(role, head);
    Sum* staged = shared + layout.table_start[role];
    walker.tables[role] = kUsual || layout.stages ? staged : table;
    if (!layout.stages || !table) continue;
    for (int i = 4 * threadIdx.x; i < job.head_size(); i += 4 * kThreads)
      *reinterpret_cast<Quad<Sum>*>(staged + i) = load_pack<4>(table + i);
  }
  if (threadIdx.x == 0) next_slot = kWarps;
  __syncthreads();

  const bool sums = kStep != PairStep::Dot && kStep != PairStep::Attend && job.sums;
  const int64_t size = job.histogram_size();
  Sum* histograms = !kUsual && job.histograms
                        ? static_cast<Sum*>(job.histograms) + blockIdx.x * size * kTileRows
                        : shared;
  const int results = kStep == PairStep::Dot ? 1 : walker.channels();
  for (int first = part * kTileRows; first < job.walk.rows; first += job.parts * kTileRows) {
    const int rows = min(kTileRows, job.walk.rows - first);
    for (int slot = warp; slot < rows;) {
      Sum* histogram = histograms + slot * size;
      if (sums) {
        for (int i = 4 * lane; i < size; i += 4 * 32)
          *reinterpret_cast<Quad<Sum>*>(histogram + i) = {};
        __syncwarp();
      }
      for (int base = 0; base < results; base += 4 * walker.team())
        walker.walk(first + slot, base, histogram);
      // Where the block must wait for its slowest warp, the rows go to whichever is free.
      slot = sums ? __shfl_sync(kAllLanes, lane ? 0 : atomicAdd(&next_slot, 1), 0) : slot + kWarps;
    }
    if (!sums) continue;
    __syncthreads();
    if (threadIdx.x == 0) next_slot = kWarps;
    walker.multiply_out(histograms, first, rows, part, first == part * kTileRows);
    __syncthreads();
  }
}

template <class Sum>
__global__ void pack_kernel(const PairJob job) {
  if (item_index() < job.table_size()) job.pack<Sum>(item_index());
}

template <class Sum>
__global__ void merge_kernel(const PairJob job) {
  const int64_t item = item_index(), cell = item % job.table_size();
  if (item >= job.sums * job.table_size()) return;
  const int sum = item >= job.table_size();
  Sum* grad = static_cast<Sum*>(sum ? job.table_grads[1] : job.table_grads[0]);
  const int64_t target = job.unpacked(cell);
  if (!grad || target < 0) return;
  Sum total = 0;
  for (int part = 0; part < job.parts; ++part) total += job.partial<Sum>(part, sum, 0)[cell];
  grad[target] = total;
}

template <class T, bool kUsual>
auto kernel_for(PairStep step) {
  switch (step) {
    case PairStep::Dot:
      return walk_kernel<T, PairStep::Dot, kUsual>;
    case PairStep::Sum:
      return walk_kernel<T, PairStep::Sum, kUsual>;
    case PairStep::Attend:
      return walk_kernel<T, PairStep::Attend, kUsual>;
    case PairStep::QueryGrad:
      return walk_kernel<T, PairStep::QueryGrad, kUsual>;
    default:
      return walk_kernel<T, PairStep::KeyGrad, kUsual>;
  }
}

template <class T>
void launch_walk(const Context& context, const PairJob& job) {
  constexpr int kSumBytes = sizeof(Accumulator<T>);
  Layout layout{4};
  while (layout.team < 32 && 4 * layout.team < job.channels) layout.team *= 2;
  uintptr_t bits = 0;
  for (const void* address : std::initializer_list<const void*>{job.q, job.k, job.v, job.grad,
                                                                job.out, job.grad_own, job.grad_v})
    bits |= uintptr_t(address);
  layout.aligned = job.channels % 4 == 0 && bits % alignof(Pack<T, 4>) == 0;

  const int64_t histogram_bytes = job.histograms ? 0 : job.histogram_bytes();
  int64_t bytes = histogram_bytes;
  for (int role = 0; role < 3; ++role) {
    layout.table_start[role] = int(bytes / kSumBytes);
    if (job.tables[role]) bytes += int64_t(job.head_size()) * kSumBytes;
  }
  layout.stages = bytes < context.shared_bytes;  // which leaves room for next_slot
  if (!layout.stages) bytes = histogram_bytes;

  const bool usual =
      job.channels == kUsualChannels && layout.aligned && layout.stages && !job.histograms;
  const auto kernel =
      usual ? kernel_for<T, sizeof(T) != 8>(job.step) : kernel_for<T, false>(job.step);
  if (bytes >= 48 << 10)  // always to the same size, so that threads cannot undo each other's
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         context.shared_bytes - 16);
  kernel<<<job.parts * job.heads, kThreads, bytes, stream_of(context)>>>(job, layout);
}

}  // namespace

void walk_pairs(const Context& context, const PairJob& job) {
  dispatch_floating(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    using Sum = Accumulator<T>;
    if (job.step == PairStep::Dot)  // pairs that no row visits score 0
      fill_bytes(context, job.weights, 0, sizeof(T) * job.walk.pairs * job.heads);
    launch_items(context, pack_kernel<Sum>, job.table_size(), job);
    if (job.parts) launch_walk<T>(context, job);
    launch_items(context, merge_kernel<Sum>, job.sums * job.table_size(), job);
  });
}

}  // namespace mmsparse::cuda
