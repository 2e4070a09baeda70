// A thread takes a sample, and a block a compact tile of them. Where the tile's nodes lie close
// together, their terms are merged in shared memory before they reach the global atomics.
#include <climits>

#include "common/cuda.cuh"
#include "spline/stencil.h"

namespace mmsparse::cuda {
namespace {

constexpr int kMaxTurns = 8;  // samples of a tile that may share a first node and be merged

// The channels that are merged at once.
template <class T>
struct alignas(16) Group {
  static constexpr int kChannels = 16 / sizeof(T);
  T values[kChannels];

  __device__ __forceinline__ Group operator*(T weight) const {
    Group product;
    MMS_UNROLL
    for (int i = 0; i < kChannels; ++i) product.values[i] = values[i] * weight;
    return product;
  }
  __device__ __forceinline__ void operator+=(const Group& other) {
    MMS_UNROLL
    for (int i = 0; i < kChannels; ++i) values[i] += other.values[i];
  }
};

struct Tiling {
  int lane_bits;  // 2^lane_bits threads share out a sample's channels
  int bits[3];    // a tile has 2^bits samples on each axis
  int64_t tiles[3], first_tile;
  int box_cells;  // the largest box of nodes that is merged in shared memory, or 0
};

template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;

// What a cell's integer sum records in place of terms that are not finite.
enum : unsigned long long { kSawPlusInfinity = 1, kSawMinusInfinity = 2 };

template <class T>
__device__ __noinline__ void add_repeatably(T* cell, T term, Adding adding, int64_t* words_of_cell,
                                            int bits, int words) {
  if (adding == Adding::Largest) {  // magnitudes order as their bits do, with NaN on top
    Bits<T> magnitude;
    memcpy(&magnitude, &term, sizeof term);
    atomicMax(reinterpret_cast<Bits<T>*>(cell), magnitude << 1 >> 1);
    return;
  }
  auto* sum = reinterpret_cast<unsigned long long*>(words_of_cell);
  const double largest = *cell;
  if (!isfinite(largest)) {
    if (isinf(term)) atomicOr(sum, term > 0 ? kSawPlusInfinity : kSawMinusInfinity);
    return;
  }
  int exponent;
  frexp(largest, &exponent);
  const double scaled = ldexp(double(term), bits - exponent), high = rint(scaled);
  atomicAdd(sum, static_cast<unsigned long long>(llrint(high)));
  if (words > 1)
    atomicAdd(sum + 1, static_cast<unsigned long long>(llrint(ldexp(scaled - high, bits))));
}

template <class T>
__global__ void round_sums_kernel(T* pushed, const int64_t* sums, int64_t cells, int bits,
                                  int words) {
  if (item_index() >= cells) return;
  T& cell = pushed[item_index()];
  const int64_t* sum = sums + item_index() * words;
  if (isfinite(cell)) {
    int exponent;
    frexp(double(cell), &exponent);
    const double low = words > 1 ? ldexp(double(sum[1]), -bits) : 0;
    cell = T(ldexp(double(sum[0]) + low, exponent - bits));
  } else if (isnan(cell) || sum[0] == (kSawPlusInfinity | kSawMinusInfinity)) {
    cell = T(NAN);
  } else if (sum[0] == kSawMinusInfinity) {
    cell = -cell;
  }
}

// The nodes of a block's samples, before the boundaries fold them into the field.
struct Box {
  int low[3], extent[3];
  int cells;  // 0 if there are too many
};

__device__ __forceinline__ int warp_min(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kAllLanes, value);
#else
  for (int step = 16; step; step /= 2) value = min(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
#endif
}

template <class F>
__device__ __forceinline__ Box find_box(Stencil<F>& stencil, bool counts, int limit) {
  __shared__ int least[3][2];  // of the first node, and of minus the last
  if (threadIdx.x < 6) least[threadIdx.x / 2][threadIdx.x % 2] = INT_MAX;
  __syncthreads();
  stencil.each_axis([&](auto& taps, int axis) {
    const int low = warp_min(counts ? taps.first : INT_MAX);
    const int high = warp_min(counts ? -(taps.first + taps.order) : INT_MAX);
    if (threadIdx.x % 32 == 0) atomicMin(&least[axis][0], low), atomicMin(&least[axis][1], high);
  });
  __syncthreads();
  Box box = {{0, 0, 0}, {1, 1, 1}};
  int64_t cells = 1;
  stencil.each_axis([&](auto&, int axis) {
    const int64_t extent = 1 - int64_t(least[axis][1]) - least[axis][0];
    box.low[axis] = least[axis][0];
    box.extent[axis] = extent < 0 ? 0 : extent > limit ? limit + 1 : int(extent);
    cells *= box.extent[axis];
  });
  box.cells = cells <= limit ? int(cells) : 0;
  return box;
}

// Adds the first `channels` of a box of sums to the field, and leaves zeros in the box.
template <class T, class Offset>
__device__ __forceinline__ void flush_box(const SplineJob& job, const Box& box, Group<T>* sums,
                                          int channels, T* pushed) {
  const float per_line = 1.f / box.extent[2], per_plane = 1.f / box.extent[1];
  for (int cell = threadIdx.x; cell < box.cells; cell += kBlock) {
    const Group<T> sum = sums[cell];
    bool reached = false;
    MMS_UNROLL
    for (int i = 0; i < Group<T>::kChannels; ++i) reached |= sum.values[i] != 0;
    if (!reached) continue;
    sums[cell] = {};
    const int line = int((cell + 0.5f) * per_line), plane = int((line + 0.5f) * per_plane);
    const int within[3] = {plane, line - plane * box.extent[1], cell - line * box.extent[2]};
    Offset offset = 0;
    MMS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const SplineAxis& along = job.axes[axis];
      offset += cell_of(box.low[axis] + within[axis], along.size, along.bound).index *
                Offset(job.pushed.axes[axis]);
    }
    MMS_UNROLL
    for (int i = 0; i < Group<T>::kChannels; ++i)
      if (i < channels)
        atomicAdd(pushed + (offset + i * Offset(job.pushed.channel)), sum.values[i]);
  }
}

template <class F>
struct Sample {
  using T = typename F::T;
  using Offset = typename F::Offset;

  const SplineJob& job;
  Offset item, position[3], lane, lanes;
  bool exists, counts;

  __device__ __forceinline__ Sample(const SplineJob& job, const Tiling& tiling) : job(job) {
    using Unsigned = std::make_unsigned_t<Offset>;
    Unsigned tile = Unsigned(tiling.first_tile) + blockIdx.x;
    unsigned thread = threadIdx.x >> tiling.lane_bits;
    lanes = 1 << tiling.lane_bits, lane = threadIdx.x & (lanes - 1);
    exists = true;
    MMS_UNROLL
    for (int axis = 2; axis >= 0; --axis) {
      position[axis] = 0;
      if (axis < 3 - F::kDims) continue;
      const Unsigned tiles = Unsigned(tiling.tiles[axis]), bits = tiling.bits[axis];
      const Unsigned at = (tile % tiles << bits) + (thread & ((1 << bits) - 1));
      exists &= at < Unsigned(job.samples[axis]);
      position[axis] = exists ? at : 0;
      tile /= tiles, thread >>= bits;
    }
    item = tile;
  }

  __device__ __forceinline__ T* entry(const Strided& tensor, Offset channel = 0) const {
    return tensor.at<T>(item, position) + channel * Offset(tensor.channel);
  }
  __device__ __forceinline__ T* volume(const Strided& tensor, Offset channel) const {
    return static_cast<T*>(tensor.data) +
           (item * Offset(tensor.batch) + channel * Offset(tensor.channel));
  }
  __device__ __forceinline__ Value<F> value(Offset channel) const {
    return Value<F>::load(job, entry(job.values, channel));
  }

  template <bool kGridGrad>
  __device__ __forceinline__ void pull(const Stencil<F>& stencil) const {
    const auto same = [](T sum) { return sum; };
    T grad[3] = {};
#pragma unroll 1
    for (Offset channel = lane; exists && channel < Offset(job.channels); channel += lanes) {
      Jet<T> jet = {};
      if (counts) {
        jet = gather<F::kSloped + kGridGrad, T>(stencil.outer, stencil.middle, stencil.inner,
                                                volume(job.field, channel),
                                                [](const T* node) { return __ldg(node); });
        if constexpr (kGridGrad) value(channel).add_grid_grad(job, jet, grad);
      }
      if (job.pulled.present) store_pulled<F>(job, entry(job.pulled, channel), jet, same);
    }
    if constexpr (kGridGrad) {
      for (int step = 1; step < lanes; step *= 2) {
        MMS_UNROLL
        for (int axis = 3 - F::kDims; axis < 3; ++axis)
          grad[axis] += __shfl_xor_sync(kAllLanes, grad[axis], step);
      }
      if (exists && !lane)
        store_components<F>(job, job.grid_grad, entry(job.grid_grad), grad, same);
    }
  }

  __device__ __forceinline__ void push(const Stencil<F>& stencil) const {
#pragma unroll 1
    for (Offset channel = lane; counts && channel < Offset(job.channels); channel += lanes)
      value(channel).scatter(stencil.outer, stencil.middle, stencil.inner,
                             volume(job.pushed, channel), [&](T* cell, T term) {
                               if (!F::kGeneral || job.adding == Adding::Floats)
                                 return void(atomicAdd(cell, term));
                               int64_t* words =
                                   job.sums + (cell - static_cast<T*>(job.pushed.data)) * job.words;
                               add_repeatably(cell, term, job.adding, words, job.bits, job.words);
                             });
  }

  // Shared memory has no fast atomic sum of floats, and needs none: the block takes one node of
  // the stencil at a time, so that only samples with the same first node meet, and those take
  // turns.
  __device__ __forceinline__ void push_merged(Stencil<F>& stencil, const Box& box) {
    extern __shared__ uint4 shared[];
    auto* sums = reinterpret_cast<Group<T>*>(shared);
    int* arrivals = reinterpret_cast<int*>(shared);
    const int steps[3] = {box.extent[1] * box.extent[2], box.extent[2], 1};
    for (int cell = threadIdx.x; cell < box.cells; cell += kBlock) sums[cell] = {};
    int origin = 0, turn = -1;
    if (counts)
      stencil.each_axis(
          [&](auto& taps, int axis) { origin += (taps.first - box.low[axis]) * steps[axis]; });
    __syncthreads();
    if (counts) turn = atomicAdd(arrivals + origin, 1);
    __syncthreads();
    if (turn == 0) arrivals[origin] = 0;
    counts = turn >= kMaxTurns;
    push(stencil);

    stencil.each_axis([&](auto& taps, int axis) {
      taps.order = job.axes[axis].order;  // every thread must reach every barrier
      taps.each([&](int k) { taps.write[k] = k * steps[axis]; });
    });
    for (Offset first = 0; first < Offset(job.channels); first += Group<T>::kChannels) {
      const int channels = int(min(Offset(job.channels) - first, Offset(Group<T>::kChannels)));
      Value<F, Group<T>> group = {};
      MMS_UNROLL
      for (int i = 0; i < Group<T>::kChannels; ++i) {
        if (turn < 0 || i >= channels) continue;
        const Value<F> one = value(first + i);
        MMS_UNROLL
        for (int part = 0; part < 3; ++part) group.parts[part].values[i] = one.parts[part];
      }
#pragma unroll 1
      for (int now = 0; now < kMaxTurns && __syncthreads_or(turn == now); ++now)
        group.scatter(stencil.outer, stencil.middle, stencil.inner, sums + origin,
                      [&](Group<T>* cell, const Group<T>& terms) {
                        if (turn == now) {
                          Group<T> sum = *cell;
                          sum += terms;
                          *cell = sum;
                        }
                        __syncthreads();
                      });
      flush_box<T, Offset>(job, box, sums, channels, volume(job.pushed, first));
    }
  }
};

// Without kAdjoints it only fills `pulled`, and needs fewer registers.
template <class F, bool kAdjoints>
__global__ void __launch_bounds__(kBlock, F::kOrder == 1 && !F::kSloped ? 4 : 2)
    sweep_kernel(const SplineJob job, const Tiling tiling) {
  Sample<F> sample(job, tiling);
  Stencil<F> stencil;
  sample.counts = sample.exists && stencil.place(job, sample.entry(job.grid));
  if constexpr (!kAdjoints) {
    sample.template pull<false>(stencil);
  } else {
    if (job.grid_grad.present) sample.template pull<true>(stencil);
    if (!job.pushed.present) return;
    if (tiling.box_cells) {
      const Box box = find_box(stencil, sample.counts, tiling.box_cells);
      if (box.cells) return sample.push_merged(stencil, box);
    }
    sample.push(stencil);
  }
}

Tiling choose_tiling(const Context& context, const SplineJob& job) {
  Tiling tiling = {};
  // Threads go across channels where those are adjacent, or where samples cannot fill the device.
  const Strided& volume = job.pushed.present ? job.pushed : job.field;
  const int64_t samples = job.batch * job.samples[0] * job.samples[1] * job.samples[2];
  const int64_t channels_a_thread = volume.channel == 1 ? 1 : 8;
  while (tiling.lane_bits < 5 && channels_a_thread << (tiling.lane_bits + 1) <= job.channels &&
         (volume.channel == 1 || samples << tiling.lane_bits < 1024 * context.multiprocessors))
    ++tiling.lane_bits;

  int nodes = 1;
  for (const SplineAxis& axis : job.axes) nodes *= axis.order + 1;
  // Merging one channel takes as long as merging a group, and pays only for large stencils.
  const bool merges = job.pushed.present && job.adding == Adding::Floats && job.channels &&
                      !tiling.lane_bits && nodes >= (job.channels > 1 ? 4 : 64);
  // The larger box stays within the 48 KB that a kernel may have without asking.
  if (merges) tiling.box_cells = nodes > 8 ? 3000 : 1536;

  // A run along the last axis coalesces. Beyond that, the squarer a tile, the fewer its nodes.
  const int run_bits = (merges ? 4 : 5) - tiling.lane_bits;
  for (int threads = 1 << tiling.lane_bits; threads < kBlock; threads *= 2) {
    const auto has_room = [&](int axis) { return job.samples[axis] > 1 << tiling.bits[axis]; };
    int grown = 2;
    if (!has_room(2) || tiling.bits[2] >= run_bits)
      for (int axis = 1; axis >= 0; --axis)
        if (has_room(axis) && (grown == 2 || tiling.bits[axis] < tiling.bits[grown])) grown = axis;
    ++tiling.bits[grown];
  }
  for (int axis = 0; axis < 3; ++axis)
    tiling.tiles[axis] = ceil_div(job.samples[axis], 1 << tiling.bits[axis]);
  return tiling;
}

}  // namespace

void sweep_spline(const Context& context, const SplineJob& job) {
  if (job.pulled.present && job.pushed.present && !job.grid_grad.present) {
    SplineJob pull = job, push = job;
    pull.pushed.present = push.pulled.present = false;
    return sweep_spline(context, pull), sweep_spline(context, push);
  }
  Tiling tiling = choose_tiling(context, job);
  const int64_t tiles = job.batch * tiling.tiles[0] * tiling.tiles[1] * tiling.tiles[2];
  dispatch_form<int>(job, [&](auto form) {
    const auto kernel = job.pushed.present || job.grid_grad.present
                            ? sweep_kernel<decltype(form), true>
                            : sweep_kernel<decltype(form), false>;
    for (; tiling.first_tile < tiles; tiling.first_tile += INT_MAX)
      kernel<<<std::min<int64_t>(tiles - tiling.first_tile, INT_MAX), kBlock,
               tiling.box_cells * sizeof(Group<float>), stream_of(context)>>>(job, tiling);
  });
}

void clear_spline_sums(const Context& context, void* data, int64_t bytes) {
  fill_bytes(context, data, 0, bytes);
}

void round_spline_sums(const Context& context, const SplineJob& job) {
  const auto run = [&](auto* pushed) {
    launch_items(context, round_sums_kernel<std::remove_pointer_t<decltype(pushed)>>, job.cells,
                 pushed, job.sums, job.cells, job.bits, job.words);
  };
  job.dtype == DType::Float64 ? run(static_cast<double*>(job.pushed.data))
                              : run(static_cast<float*>(job.pushed.data));
}

}  // namespace mmsparse::cuda
