// Each direction is one cooperative launch. A block sums its share of the rows, waits for the
// others, totals their sums and writes its rows' results. Rows pass through a ring in shared
// memory. The second pass runs backwards, so that it starts with those that are still there, and
// goes on with those still in the L2 cache.
#include <cooperative_groups.h>

#include "common/cuda.cuh"
#include "conv/ptx.cuh"
#include "norm/norm.h"

namespace mmsparse::cuda {
namespace {

constexpr int kMostThreads = 512;
constexpr int kMostChannels = 64;  // of one block, which reads every part's sums of them

// Block (x, y) takes the x-th group of channels, and every gridDim.y-th run of rows.
struct Layout {
  int lanes;  // threads across a row: a power of two, up to 32
  int cells;  // of 16 bytes, that each thread has in shared memory
};

template <class Sum>
struct Shared {
  Sum warp_sums[kMostThreads / 32][2][kMostChannels];
  Sum channel_values[3][kMostChannels];
  double state[4][kMostChannels];
};

// A thread keeps the same V channels. In a step it takes 16 bytes of each tensor: V channels of
// one row, or one channel of several.
template <class T, int V>
struct Sweep {
  using Sum = Accumulator<T>;
  static constexpr int kValues = 16 / sizeof(T), kRows = kValues / V;
  using Cell = Pack<T, kValues>;

  const NormShape& shape;
  const Layout layout;
  Shared<Sum>& shared;
  Cell* cells;
  int slots, slot, within, first_channel, channel, rows, first_row, row_step, steps;
  bool active;

  __device__ Sweep(const NormShape& shape, Layout layout, char* memory)
      : shape(shape), layout(layout), shared(*reinterpret_cast<Shared<Sum>*>(memory)) {
    const int lane_bits = __ffs(layout.lanes) - 1;
    cells = reinterpret_cast<Cell*>(memory + sizeof(Shared<Sum>)) + threadIdx.x;
    slots = blockDim.x >> lane_bits, slot = threadIdx.x >> lane_bits;
    within = (threadIdx.x & (layout.lanes - 1)) * V;
    first_channel = blockIdx.x * layout.lanes * V, channel = first_channel + within;
    active = channel < shape.channels;
    rows = shape.rows.live();
    first_row = blockIdx.y * slots + slot, row_step = gridDim.y * slots;
    steps = active ? unsigned(rows - first_row + row_step * kRows - 1) / (row_step * kRows) : 0;
  }

  // Whether value i of a step's cell is of a row in use.
  __device__ __forceinline__ bool holds(int step, int i) const {
    return kRows == 1 || first_row + (step * kRows + i) * row_step < rows;
  }
  __device__ __forceinline__ int64_t element(int step, int i, int pitch) const {
    return int64_t(first_row + (step * kRows + i) * row_step) * pitch + channel;
  }

  __device__ __forceinline__ void fetch(int cell, const void* matrix, int step, int pitch) const {
    const T* from = static_cast<const T*>(matrix);
    if constexpr (kRows == 1) {
      copy_segment(shared_address(cells + cell * blockDim.x),
                   reinterpret_cast<const char*>(from + element(step, 0, pitch)), true);
    } else {
      Cell values = {};
      MMS_UNROLL
      for (int i = 0; i < kRows; ++i)
        if (holds(step, i)) values[i] = from[element(step, i, pitch)];
      keep(cell, values);
    }
  }
  __device__ __forceinline__ void keep(int cell, const Cell& values) const {
    uint4 word;
    memcpy(&word, &values, sizeof word);
    reinterpret_cast<uint4*>(cells)[cell * blockDim.x] = word;
  }
  __device__ __forceinline__ Cell read(int cell) const {
    return load_pack<kValues>(cells[cell * blockDim.x].values);
  }
  __device__ __forceinline__ void write(void* matrix, int step, const Cell& values) const {
    T* to = static_cast<T*>(matrix);
    if constexpr (kRows == 1) {
      store_pack(to + element(step, 0, shape.channels), values);
    } else {
      MMS_UNROLL
      for (int i = 0; i < kRows; ++i)
        if (holds(step, i)) to[element(step, i, shape.channels)] = values[i];
    }
  }

  // Calls fetch(step, place, turn) kAhead steps before use(step, place, turn). A step has a place
  // in a ring of `places`, and a turn in one of kAhead.
  template <int kAhead, bool kBackwards, class Fetch, class Between, class Use>
  __device__ __forceinline__ void run(int places, Fetch fetch, Between between, Use use) const {
    const auto after = [&](int place) {
      return kBackwards ? (place ? place : places) - 1 : place + 1 < places ? place + 1 : 0;
    };
    const int steps = kBackwards && shape.stage == Stage::Sums ? 0 : this->steps;
    int reading = kBackwards ? max(steps - 1, 0) % places : 0, writing = reading;
    const auto step_of = [&](int nth) { return kBackwards ? steps - 1 - nth : nth; };
#pragma unroll 1
    for (int nth = 0; nth < kAhead; ++nth, writing = after(writing)) {
      if (nth < steps) fetch(step_of(nth), writing, nth);
      commit_copies();
    }
    between();
#pragma unroll 1
    for (int nth = 0, turn = 0; nth < steps; ++nth, turn = turn + 1 < kAhead ? turn + 1 : 0) {
      wait_copies<kAhead - 1>();
      use(step_of(nth), reading, turn);
      if (nth + kAhead < steps) fetch(step_of(nth + kAhead), writing, turn);
      commit_copies();
      reading = after(reading), writing = after(writing);
    }
  }

  __device__ __forceinline__ Pack<Sum, V> statistic(int row) const {
    if (!active) return {};
    return load_pack<V>(static_cast<const Sum*>(shape.statistics) + row * shape.channels + channel);
  }
  __device__ __forceinline__ Pack<Sum, V> channel_value(int row) const {
    return load_pack<V>(shared.channel_values[row] + within);
  }

  // Thread t of these finishes the block's channel t.
  __device__ __forceinline__ bool finishes() const {
    return threadIdx.x < layout.lanes * V && first_channel + threadIdx.x < shape.channels;
  }

  __device__ __forceinline__ void total_in_block(Sum (&sums)[2][V], Sum (&totals)[2]) const {
    for (int width = layout.lanes; width < 32; width *= 2) {
      MMS_UNROLL
      for (int i = 0; i < 2 * V; ++i)
        sums[i / V][i % V] += __shfl_xor_sync(kAllLanes, sums[i / V][i % V], width);
    }
    if (threadIdx.x % 32 < layout.lanes) {
      MMS_UNROLL
      for (int i = 0; i < 2 * V; ++i)
        shared.warp_sums[threadIdx.x / 32][i / V][within + i % V] = sums[i / V][i % V];
    }
    __syncthreads();
    totals[0] = totals[1] = 0;
    if (!finishes()) return;
#pragma unroll 8
    for (int warp = 0; warp < blockDim.x / 32; ++warp)
      totals[0] += shared.warp_sums[warp][0][threadIdx.x],
          totals[1] += shared.warp_sums[warp][1][threadIdx.x];
  }

  // Gives each finishing thread its channel's totals, which are the same in every block.
  __device__ __forceinline__ void total(Sum (&sums)[2][V], Sum (&totals)[2]) const {
    total_in_block(sums, totals);
    if (gridDim.y == 1) return;
    const auto part_of = [&](int part) {
      return static_cast<Sum*>(shape.partials) + int64_t(part) * 2 * shape.channels + first_channel;
    };
    if (finishes()) {
      part_of(blockIdx.y)[threadIdx.x] = totals[0];
      part_of(blockIdx.y)[shape.channels + threadIdx.x] = totals[1];
    }
    cooperative_groups::this_grid().sync();
    MMS_UNROLL
    for (int i = 0; i < 2 * V; ++i) sums[i / V][i % V] = 0;
#pragma unroll 3
    for (int part = slot; active && part < gridDim.y; part += slots) {
      const auto first = load_pack<V>(part_of(part) + within),
                 second = load_pack<V>(part_of(part) + shape.channels + within);
      MMS_UNROLL
      for (int v = 0; v < V; ++v) sums[0][v] += first[v], sums[1][v] += second[v];
    }
    total_in_block(sums, totals);
  }
};

// Steps in flight. Either direction then needs kLeastCells for a tensor more.
constexpr int kForwardAhead = 6, kBackwardAhead = 4, kLeastCells = 12;

template <class T, int V>
__global__ void __launch_bounds__(kMostThreads, 1)
    batch_norm_kernel(const __grid_constant__ NormJob job, const Layout layout) {
  using Sum = Accumulator<T>;
  using Cell = typename Sweep<T, V>::Cell;
  constexpr int kValues = Sweep<T, V>::kValues;
  extern __shared__ __align__(16) char memory[];
  const Sweep<T, V> sweep(job, layout, memory);
  const int places = layout.cells - (job.residual ? kForwardAhead : 0);
  const bool summing = job.parts && sweep.rows;
  const int own_channel = sweep.first_channel + threadIdx.x % kMostChannels;
  auto& state = sweep.shared.state;
  const auto read_state = [&] {
    if (own_channel >= job.channels) return;
    for (int which = threadIdx.x / kMostChannels; which < 4; which += blockDim.x / kMostChannels) {
      const ChannelVector& vector = which == 0   ? job.gamma
                                    : which == 1 ? job.beta
                                    : which == 2 ? job.running_mean
                                                 : job.running_var;
      state[which][threadIdx.x % kMostChannels] =
          read_channel(vector, own_channel, which % 3 ? 0.0 : 1.0);
    }
  };

  Sum sums[2][V] = {}, totals[2] = {};
  T own_pivot = {};
  if (summing) {
    const T* first_row = static_cast<const T*>(job.x);
    Pack<T, V> pivot = {};
    if (sweep.active) pivot = load_pack<V>(first_row + sweep.channel);
    if (sweep.finishes()) own_pivot = first_row[own_channel];
    sweep.template run<kForwardAhead, false>(
        places, [&](int step, int place, int) { sweep.fetch(place, job.x, step, job.channels); },
        read_state,
        [&](int step, int place, int) {
          const Cell x = sweep.read(place);
          MMS_UNROLL
          for (int i = 0; i < kValues; ++i) {
            const Sum centred = sweep.holds(step, i) ? Sum(x[i]) - Sum(pivot[i % V]) : 0;
            sums[0][i % V] += centred, sums[1][i % V] += centred * centred;
          }
        });
  } else {
    read_state();
  }

  Pack<Sum, V> mean, scale, beta;
  const auto find_statistics = [&] {
    summing ? sweep.total(sums, totals) : __syncthreads();
    if (sweep.finishes()) {
      const int t = threadIdx.x;
      const Normalizer found = job.finish<Sum>(
          own_channel, {state[0][t], state[1][t], state[2][t], state[3][t]}, Sum(own_pivot),
          totals[0], totals[1],
          [&](auto& to, double value) { store_as(to.data, to.dtype, own_channel, value); },
          blockIdx.y == gridDim.y - 1);
      auto& to = sweep.shared.channel_values;
      to[0][t] = Sum(found.mean), to[1][t] = Sum(found.scale), to[2][t] = Sum(found.beta);
    }
    __syncthreads();
    mean = sweep.channel_value(0), scale = sweep.channel_value(1), beta = sweep.channel_value(2);
  };
  const int first_kept = summing ? sweep.steps - places : sweep.steps;
  sweep.template run<kForwardAhead, true>(
      places,
      [&](int step, int place, int turn) {
        if (step < first_kept) sweep.fetch(place, job.x, step, job.channels);
        if (job.residual) sweep.fetch(places + turn, job.residual, step, job.channels);
      },
      find_statistics,
      [&](int step, int place, int turn) {
        const Cell x = sweep.read(place), added = job.residual ? sweep.read(places + turn) : Cell{};
        Cell result;
        MMS_UNROLL
        for (int i = 0; i < kValues; ++i) {
          const Sum value = fma(Sum(x[i]) - mean[i % V], scale[i % V], beta[i % V]) + Sum(added[i]);
          result[i] = T(job.relu && value < 0 ? Sum(0) : value);
        }
        sweep.write(job.out, step, result);
      });
}

template <class T, int V>
__global__ void __launch_bounds__(kMostThreads, 1)
    batch_norm_backward_kernel(const __grid_constant__ NormGradJob job, const Layout layout) {
  using Sum = Accumulator<T>;
  using Cell = typename Sweep<T, V>::Cell;
  constexpr int kValues = Sweep<T, V>::kValues;
  extern __shared__ __align__(16) char memory[];
  const Sweep<T, V> sweep(job, layout, memory);
  const int places = (layout.cells - (job.out ? kBackwardAhead : 0)) / 2;
  const int own_channel = sweep.first_channel + threadIdx.x;
  const auto mean = sweep.statistic(kMean), scale = sweep.statistic(kScale),
             beta = sweep.statistic(kBeta);
  const Sum* inverse_stds = static_cast<const Sum*>(job.statistics) + kInverseStd * job.channels;
  const Sum inverse_std = sweep.finishes() ? inverse_stds[own_channel] : 0;
  const auto mask_by_input = [&](Cell& grad, const Cell& x) {
    MMS_UNROLL
    for (int i = 0; i < kValues; ++i)
      if (fma(Sum(x[i]) - mean[i % V], scale[i % V], beta[i % V]) <= 0) grad[i] = T{};
  };

  Sum sums[2][V] = {}, totals[2] = {};
  if (job.parts)
    sweep.template run<kBackwardAhead, false>(
        places,
        [&](int step, int place, int turn) {
          sweep.fetch(place, job.x, step, job.channels);
          sweep.fetch(places + place, job.grad, step, job.grad_pitch);
          if (job.out) sweep.fetch(2 * places + turn, job.out, step, job.channels);
        },
        [] {},
        [&](int step, int place, int turn) {
          const Cell x = sweep.read(place);
          Cell grad = sweep.read(places + place);
          if (job.out) {
            const Cell out = sweep.read(2 * places + turn);
            MMS_UNROLL
            for (int i = 0; i < kValues; ++i)
              if (Sum(out[i]) <= 0) grad[i] = T{};
            sweep.write(job.grad_residual, step, grad);
          } else if (job.relu) {
            mask_by_input(grad, x);
          }
          if (job.relu) sweep.keep(places + place, grad);
          MMS_UNROLL
          for (int i = 0; i < kValues; ++i) {
            sums[0][i % V] += Sum(grad[i]);
            sums[1][i % V] += Sum(grad[i]) * (Sum(x[i]) - mean[i % V]);
          }
        });

  Pack<Sum, V> constant, slope;
  const auto find_terms = [&] {
    if (job.parts) sweep.total(sums, totals);
    if (sweep.finishes()) {
      const GradTerms found = job.finish(
          own_channel, inverse_std, totals[0], totals[1],
          [&](auto& to, double value) { store_as(to.data, to.dtype, own_channel, value); },
          blockIdx.y == gridDim.y - 1);
      auto& to = sweep.shared.channel_values;
      to[0][threadIdx.x] = Sum(found.constant), to[1][threadIdx.x] = Sum(found.slope);
    }
    __syncthreads();
    constant = sweep.channel_value(0), slope = sweep.channel_value(1);
  };
  const int first_kept = job.parts ? sweep.steps - places : sweep.steps;
  sweep.template run<kBackwardAhead, true>(
      places,
      [&](int step, int place, int) {
        if (step >= first_kept) return;
        sweep.fetch(place, job.x, step, job.channels);
        sweep.fetch(places + place, job.out ? job.grad_residual : job.grad, step,
                    job.out ? job.channels : job.grad_pitch);
      },
      find_terms,
      [&](int step, int place, int) {
        const Cell x = sweep.read(place);
        Cell grad = sweep.read(places + place);
        if (job.relu && !job.out && step < first_kept) mask_by_input(grad, x);
        MMS_UNROLL
        for (int i = 0; i < kValues; ++i) {
          const Sum centred = Sum(x[i]) - mean[i % V];
          grad[i] = T((Sum(grad[i]) - constant[i % V] - centred * slope[i % V]) * scale[i % V]);
        }
        sweep.write(job.grad_x, step, grad);
      });
}

// Blocks cover whole cache lines of a row, or half lines where that leaves no thread idle.
int lanes_for(int packs, int width) {
  const int most = width == 1 ? 32 : packs % 8 == 4 ? 4 : 8;
  int lanes = 1;
  while (lanes < packs && lanes < most) lanes *= 2;
  return lanes;
}

template <class Job>
void launch(const Context& context, void (*kernel)(Job, Layout), const Job& job, int width) {
  const int fixed = job.dtype == DType::Float64 ? sizeof(Shared<double>) : sizeof(Shared<float>);
  // Turing's 64 KiB hold the ring of fewer threads.
  int threads = kMostThreads;
  while (fixed + kLeastCells * threads * 16 > context.shared_bytes) threads /= 2;
  Layout layout{lanes_for(job.channels / width, width),
                (context.shared_bytes - fixed) / (threads * 16)};
  const int groups = int(ceil_div(job.channels / width, layout.lanes));
  const int wanted = job.parts ? job.parts : int(ceil_div(job.rows.capacity, 256));
  const dim3 grid(groups, std::max(1, std::min(wanted, context.multiprocessors / groups)));
  const int bytes = fixed + layout.cells * threads * 16;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  void* arguments[] = {const_cast<Job*>(&job), &layout};
  if (job.parts && grid.y > 1)
    cudaLaunchCooperativeKernel(kernel, grid, threads, arguments, bytes, stream_of(context));
  else
    kernel<<<grid, threads, bytes, stream_of(context)>>>(job, layout);
}

}  // namespace

void batch_norm(const Context& context, const NormJob& job) {
  dispatch_packs(job.dtype, job.channels, {job.x, job.residual, job.out, job.statistics},
                 [&](auto zero, auto width) {
                   launch(context, batch_norm_kernel<decltype(zero), width()>, job, width());
                 });
}

void batch_norm_backward(const Context& context, const NormGradJob& job) {
  const auto addresses = {job.x,
                          job.grad,
                          job.out,
                          (const void*)job.grad_x,
                          (const void*)job.grad_residual,
                          (const void*)job.statistics};
  dispatch_packs(job.dtype, job.channels | job.grad_pitch, addresses, [&](auto zero, auto width) {
    launch(context, batch_norm_backward_kernel<decltype(zero), width()>, job, width());
  });
}

}  // namespace mmsparse::cuda
