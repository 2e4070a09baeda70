// Each direction is three launches: partial sums, their totals, and one pass that writes the
// result. That pass runs over the rows backwards, to find the last ones still in the L2 cache.
#include "common/cuda.cuh"
#include "norm/norm.h"

namespace mmsparse::cuda {
namespace {

constexpr int kSumThreads = 512;
constexpr int kRowsAtOnce = 4;  // loads that a thread has in flight, for each tensor

// A thread keeps the same V channels, and a block covers `slots` rows at a time.
template <int V>
struct Place {
  int lanes, slots, slot, channel;
  bool active;

  __device__ explicit Place(int channels) : lanes(min(channels / V, int(blockDim.x))) {
    slots = blockDim.x / lanes;
    slot = threadIdx.x / lanes;
    channel = (blockIdx.y * lanes + threadIdx.x % lanes) * V;
    active = slot < slots && channel < channels;
  }

  // Calls load(i, element) for a few rows, then use(i, element) for the same ones.
  template <bool kBackwards, int kRows, class Load, class Use>
  __device__ __forceinline__ void sweep(const NormShape& shape, Load load, Use use) const {
    const int rows = shape.rows.live();
    const auto element = [&](int row) {
      return int64_t(kBackwards ? rows - 1 - row : row) * shape.channels + channel;
    };
    for (int row = blockIdx.x * slots * kRows + slot; row < rows;
         row += gridDim.x * slots * kRows) {
      MMS_UNROLL
      for (int i = 0; i < kRows; ++i)
        if (row + i * slots < rows) load(i, element(row + i * slots));
      MMS_UNROLL
      for (int i = 0; i < kRows; ++i)
        if (row + i * slots < rows) use(i, element(row + i * slots));
    }
  }

  template <class Sum>
  __device__ __forceinline__ Pack<Sum, V> row_of(const void* matrix, int row, int channels) const {
    return load_pack<V>(static_cast<const Sum*>(matrix) + row * channels + channel);
  }

  template <class Sum>
  __device__ __forceinline__ void write_partials(const NormShape& shape, Sum (&sums)[2 * V]) const {
    __shared__ Sum shared[2 * V][kSumThreads];
    for (int half = slots > 1 ? 1 << (31 - __clz(slots - 1)) : 0; half; half /= 2) {
      if (slot >= half && slot < 2 * half) {
        MMS_UNROLL
        for (int i = 0; i < 2 * V; ++i) shared[i][threadIdx.x] = sums[i];
      }
      __syncthreads();
      if (slot < half && slot + half < slots) {
        MMS_UNROLL
        for (int i = 0; i < 2 * V; ++i) sums[i] += shared[i][threadIdx.x + half * lanes];
      }
    }
    if (!active || slot) return;
    Sum* to =
        static_cast<Sum*>(shape.partials) + int64_t(blockIdx.x) * 2 * shape.channels + channel;
    MMS_UNROLL
    for (int i = 0; i < 2 * V; ++i) to[i / V * shape.channels + i % V] = sums[i];
  }
};

// A block totals 8 channels. True for the threads that hold a channel's totals.
template <class Sum>
__device__ __forceinline__ bool total_partials(const NormShape& shape, int& channel, double& first,
                                               double& second) {
  __shared__ double shared[2][kBlock / 32][8];
  channel = blockIdx.x * 8 + threadIdx.x % 8;
  Sum own[2] = {};
  if (channel < shape.channels) {
#pragma unroll 9
    for (int part = threadIdx.x / 8; part < shape.parts; part += kBlock / 8) {
      const Sum* from =
          static_cast<const Sum*>(shape.partials) + int64_t(part) * 2 * shape.channels + channel;
      own[0] += from[0], own[1] += from[shape.channels];
    }
  }
  MMS_UNROLL
  for (int i = 0; i < 2; ++i) {
    own[i] += __shfl_xor_sync(kAllLanes, own[i], 8);
    own[i] += __shfl_xor_sync(kAllLanes, own[i], 16);
    if (threadIdx.x % 32 < 8) shared[i][threadIdx.x / 32][threadIdx.x % 8] = own[i];
  }
  __syncthreads();
  if (threadIdx.x >= 8 || channel >= shape.channels) return false;
  first = second = 0;
  for (int warp = 0; warp < kBlock / 32; ++warp)
    first += shared[0][warp][threadIdx.x], second += shared[1][warp][threadIdx.x];
  return true;
}

template <class T, int V>
__global__ void __launch_bounds__(kSumThreads, 2) moments_kernel(const NormJob job) {
  using Sum = Accumulator<T>;
  const Place<V> place(job.channels);
  Sum sums[2 * V] = {};
  if (place.active) {
    const T* x = static_cast<const T*>(job.x);
    const auto pivot = load_pack<V>(x + place.channel);
    Pack<T, V> values[kRowsAtOnce];
    place.template sweep<false, kRowsAtOnce>(
        job, [&](int i, int64_t at) { values[i] = load_pack<V>(x + at); },
        [&](int i, int64_t) {
          MMS_UNROLL
          for (int v = 0; v < V; ++v) {
            const Sum centred = Sum(values[i][v]) - Sum(pivot[v]);
            sums[v] += centred, sums[V + v] += centred * centred;
          }
        });
  }
  place.write_partials(job, sums);
}

template <class Sum>
__global__ void statistics_kernel(const NormJob job) {
  int c;
  double sum, squares;
  if (!total_partials<Sum>(job, c, sum, squares)) return;
  job.finish<Sum>(
      c, job.parts ? load_as<double>(job.x, job.dtype, c) : 0, sum, squares,
      [&](auto& vector, double otherwise) { return read_channel(vector, c, otherwise); },
      [&](auto& vector, double value) { store_as(vector.data, vector.dtype, c, value); });
}

template <class T, int V>
__global__ void __launch_bounds__(kBlock) normalize_kernel(const NormJob job) {
  using Sum = Accumulator<T>;
  const Place<V> place(job.channels);
  if (!place.active) return;
  const auto statistic = [&](int row) {
    return place.template row_of<Sum>(job.statistics, row, job.channels);
  };
  const auto mean = statistic(kMean), scale = statistic(kScale), beta = statistic(kBeta);
  Pack<T, V> values[kRowsAtOnce], added[kRowsAtOnce] = {};
  place.template sweep<true, kRowsAtOnce>(
      job,
      [&](int i, int64_t at) {
        values[i] = load_pack<V>(static_cast<const T*>(job.x) + at);
        if (job.residual) added[i] = load_pack<V>(static_cast<const T*>(job.residual) + at);
      },
      [&](int i, int64_t at) {
        Pack<T, V> result;
        MMS_UNROLL
        for (int v = 0; v < V; ++v) {
          const Sum value = fma(Sum(values[i][v]) - mean[v], scale[v], beta[v]) + Sum(added[i][v]);
          result[v] = T(job.relu && value < 0 ? Sum(0) : value);
        }
        store_pack(static_cast<T*>(job.out) + at, result);
      });
}

template <class T, int V>
__global__ void __launch_bounds__(kSumThreads) grad_sums_kernel(const NormGradJob job) {
  using Sum = Accumulator<T>;
  const Place<V> place(job.channels);
  Sum sums[2 * V] = {};
  if (place.active) {
    const auto statistic = [&](int row) {
      return place.template row_of<Sum>(job.statistics, row, job.channels);
    };
    const auto mean = statistic(kMean), scale = statistic(kScale), beta = statistic(kBeta);
    Pack<T, V> values[kRowsAtOnce], grads[kRowsAtOnce], outs[kRowsAtOnce] = {};
    place.template sweep<false, kRowsAtOnce>(
        job,
        [&](int i, int64_t at) {
          values[i] = load_pack<V>(static_cast<const T*>(job.x) + at);
          grads[i] = load_pack<V>(static_cast<const T*>(job.grad) + at);
          if (job.out) outs[i] = load_pack<V>(static_cast<const T*>(job.out) + at);
        },
        [&](int i, int64_t at) {
          MMS_UNROLL
          for (int v = 0; v < V; ++v) {
            const Sum centred = Sum(values[i][v]) - mean[v];
            if (job.relu && (job.out ? Sum(outs[i][v]) : fma(centred, scale[v], beta[v])) <= 0)
              grads[i][v] = T(Sum(0));
            sums[v] += Sum(grads[i][v]), sums[V + v] += Sum(grads[i][v]) * centred;
          }
          if (job.out) store_pack(static_cast<T*>(job.grad_residual) + at, grads[i]);
        });
  }
  place.write_partials(job, sums);
}

template <class Sum>
__global__ void grad_terms_kernel(const NormGradJob job) {
  int c;
  double sum, moment;
  if (total_partials<Sum>(job, c, sum, moment))
    job.finish<Sum>(c, sum, moment, [&](auto& vector, double value) {
      store_as(vector.data, vector.dtype, c, value);
    });
}

template <class T, int V>
__global__ void __launch_bounds__(kBlock) grad_input_kernel(const NormGradJob job) {
  using Sum = Accumulator<T>;
  const Place<V> place(job.channels);
  if (!place.active) return;
  const auto row_of = [&](const void* matrix, int row) {
    return place.template row_of<Sum>(matrix, row, job.channels);
  };
  const auto mean = row_of(job.statistics, kMean), scale = row_of(job.statistics, kScale),
             beta = row_of(job.statistics, kBeta);
  const auto constant = row_of(job.terms<Sum>(), 0), slope = row_of(job.terms<Sum>(), 1);
  const T* grad = static_cast<const T*>(job.out ? job.grad_residual : job.grad);
  const bool masks = job.relu && !job.out;
  Pack<T, V> values[kRowsAtOnce], grads[kRowsAtOnce];
  place.template sweep<true, kRowsAtOnce>(
      job,
      [&](int i, int64_t at) {
        values[i] = load_pack<V>(static_cast<const T*>(job.x) + at);
        grads[i] = load_pack<V>(grad + at);
      },
      [&](int i, int64_t at) {
        Pack<T, V> result;
        MMS_UNROLL
        for (int v = 0; v < V; ++v) {
          const Sum centred = Sum(values[i][v]) - mean[v];
          const Sum g = masks && fma(centred, scale[v], beta[v]) <= 0 ? Sum(0) : Sum(grads[i][v]);
          result[v] = T((g - constant[v] - centred * slope[v]) * scale[v]);
        }
        store_pack(static_cast<T*>(job.grad_x) + at, result);
      });
}

template <class Job>
void launch_three(const Context& context, const Job& job, int width, void (*sums)(Job),
                  void (*totals)(Job), void (*result)(Job)) {
  const int lanes = job.channels / width, slots = std::max(1, kBlock / lanes);
  const int blocks = std::min<int64_t>(ceil_div(job.rows.capacity, slots * kRowsAtOnce),
                                       12 * context.multiprocessors);
  if (job.parts)
    sums<<<dim3(job.parts, ceil_div(lanes, kSumThreads)), kSumThreads, 0, stream_of(context)>>>(
        job);
  totals<<<ceil_div(job.channels, 8), kBlock, 0, stream_of(context)>>>(job);
  if (blocks && job.stage != Stage::Sums)
    result<<<dim3(blocks, ceil_div(lanes, kBlock)), kBlock, 0, stream_of(context)>>>(job);
}

}  // namespace

void batch_norm(const Context& context, const NormJob& job) {
  dispatch_packs(job.dtype, job.channels, {job.x, job.residual, job.out, job.statistics},
                 [&](auto zero, auto width) {
                   using T = decltype(zero);
                   launch_three(context, job, width(), moments_kernel<T, width()>,
                                statistics_kernel<Accumulator<T>>, normalize_kernel<T, width()>);
                 });
}

void batch_norm_backward(const Context& context, const NormGradJob& job) {
  const auto addresses = {job.x,
                          job.grad,
                          job.out,
                          (const void*)job.grad_x,
                          (const void*)job.grad_residual,
                          (const void*)job.statistics};
  dispatch_packs(job.dtype, job.channels, addresses, [&](auto zero, auto width) {
    using T = decltype(zero);
    launch_three(context, job, width(), grad_sums_kernel<T, width()>,
                 grad_terms_kernel<Accumulator<T>>, grad_input_kernel<T, width()>);
  });
}

}  // namespace mmsparse::cuda
