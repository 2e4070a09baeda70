// A thread keeps the same eight channels of every row that it meets, so the norms' parameters and
// their gradients stay in registers. It fetches its next row before it works on this one.
#include "common/warp.cuh"
#include "rows/layer_norm.h"
#include "rows/totals.cuh"

namespace mmsparse::cuda {
namespace {

constexpr int kValues = 8;
constexpr int kMostThreads = kMaxLayerNormChannels / kValues;

template <class T>
using Values = Pack<T, kValues>;

template <class To, class From>
__device__ __forceinline__ Values<To> converted(const Values<From>& from) {
  Values<To> to;
  MMS_UNROLL
  for (int v = 0; v < kValues; ++v) to[v] = To(from[v]);
  return to;
}

// Values on their way from memory. As whole words, nothing touches them until they are needed.
template <class T>
struct Fetched {
  uint4 words[sizeof(Values<T>) / sizeof(uint4)];

  __device__ __forceinline__ Values<Accumulator<T>> values() const {
    Values<T> narrow;
    memcpy(&narrow, words, sizeof narrow);
    return converted<Accumulator<T>>(narrow);
  }
};

// `lanes` threads, a power of two, share a row. kPacked says that rows are whole, aligned packs.
template <class T, bool kPacked>
struct Place {
  using Sum = Accumulator<T>;
  int channels, lanes, slots, slot, channel;
  Sum share;  // of one channel in a row's mean

  __device__ Place(int channels, int lanes)
      : channels(channels),
        lanes(lanes),
        slots(blockDim.x / lanes),
        slot(threadIdx.x / lanes),
        channel(threadIdx.x % lanes * kValues),
        share(Sum(1) / channels) {}

  __device__ __forceinline__ bool has(int v) const {
    return channel + (kPacked ? 0 : v) < channels;
  }

  // Zeros stand for a null matrix, a row past `rows` and the channels past the last.
  __device__ __forceinline__ Fetched<T> fetch(const void* matrix, int row, int rows) const {
    Fetched<T> fetched = {};
    const T* from = static_cast<const T*>(matrix) + int64_t(row) * channels + channel;
    const bool present = matrix && row < rows;
    if constexpr (kPacked) {
      MMS_UNROLL
      for (int i = 0; i < sizeof fetched / sizeof(uint4); ++i)
        if (present && has(0)) fetched.words[i] = reinterpret_cast<const uint4*>(from)[i];
    } else {
      Values<T> values = {};
      MMS_UNROLL
      for (int v = 0; v < kValues; ++v)
        if (present && has(v)) values[v] = from[v];
      memcpy(&fetched, &values, sizeof values);
    }
    return fetched;
  }

  __device__ __forceinline__ void store(void* matrix, int row, const Values<T>& values) const {
    T* to = static_cast<T*>(matrix) + int64_t(row) * channels + channel;
    if constexpr (kPacked) {
      if (has(0)) store_pack(to, values);
    } else {
      MMS_UNROLL
      for (int v = 0; v < kValues; ++v)
        if (has(v)) to[v] = values[v];
    }
  }

  __device__ __forceinline__ void clear_spare_rows(void* matrix, Rows rows) const {
    if (!matrix) return;
    for (int row = rows.live() + blockIdx.x * slots + slot; row < rows.capacity;
         row += gridDim.x * slots)
      store(matrix, row, {});
  }

  __device__ __forceinline__ Values<Sum> parameter(const ChannelVector& vector,
                                                   Sum otherwise) const {
    Values<Sum> values;
    if (kPacked && has(0) && vector.dtype == DType::Float32 && sizeof(Sum) == sizeof(float) &&
        uintptr_t(vector.data) % 16 == 0)
      return load_pack<kValues>(static_cast<const Sum*>(vector.data) + channel);
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v)
      values[v] = has(v) ? read_channel(vector, channel + v, otherwise) : Sum(0);
    return values;
  }

  // Turns each thread's sums into their means over the row. The whole block must call it.
  template <int N>
  __device__ __forceinline__ void means(Sum (&sums)[N]) const {
    MMS_UNROLL
    for (int step = 1; step < kWarp; step *= 2) {
      MMS_UNROLL
      for (Sum& sum : sums) {
        const Sum other = __shfl_xor_sync(kAllLanes, sum, step);  // cheaper than a branch
        if (step < lanes) sum += other;
      }
    }
    if (lanes > kWarp) {
      __shared__ Sum of_warp[N][kMostThreads / kWarp];
      __syncthreads();
      MMS_UNROLL
      for (int i = 0; i < N; ++i) {
        if (lane_index() == 0) of_warp[i][threadIdx.x / kWarp] = sums[i];
        sums[i] = 0;
      }
      __syncthreads();
#pragma unroll 1
      for (int warp = slot * lanes / kWarp; warp < (slot + 1) * lanes / kWarp; ++warp) {
        MMS_UNROLL
        for (int i = 0; i < N; ++i) sums[i] += of_warp[i][warp];
      }
    }
    MMS_UNROLL
    for (Sum& sum : sums) sum *= share;
  }

  __device__ __forceinline__ void normalize(Values<Sum>& x, Sum eps, const Values<Sum>& weight,
                                            const Values<Sum>& bias) const {
    Sum mean[1] = {}, variance[1] = {};
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) mean[0] += x[v];
    means(mean);
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) x[v] -= has(v) ? mean[0] : 0, variance[0] += x[v] * x[v];
    means(variance);
    const Sum inverse_std = rsqrt(variance[0] + eps);
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) x[v] = x[v] * inverse_std * weight[v] + bias[v];
  }

  // Turns `grad` into the gradient of the norm's input `x`.
  __device__ __forceinline__ void normalize_backward(Values<Sum>& grad, Values<Sum> x, Sum eps,
                                                     const Values<Sum>& weight,
                                                     Values<Sum>& grad_weight,
                                                     Values<Sum>& grad_bias) const {
    Values<Sum> scaled;
    Sum first[2] = {}, second[2] = {};  // moments of x and of the scaled gradient
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) {
      scaled[v] = grad[v] * weight[v];
      first[0] += x[v], first[1] += scaled[v];
    }
    means(first);
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) {
      x[v] -= has(v) ? first[0] : 0;
      second[0] += x[v] * x[v], second[1] += scaled[v] * x[v];
    }
    means(second);
    const Sum inverse_std = rsqrt(second[0] + eps);
    const Sum constant = first[1] * inverse_std, slope = second[1] * inverse_std * inverse_std;
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) {
      const Sum standard = x[v] * inverse_std;
      grad_weight[v] += grad[v] * standard, grad_bias[v] += grad[v];
      grad[v] = scaled[v] * inverse_std - constant - standard * slope;
    }
  }

  // Adds up `sums` over the block's rows, in a fixed order.
  __device__ __forceinline__ void write_partial(const Values<Sum>& sums, Sum* to) const {
    __shared__ Values<Sum> of_thread[kMostThreads];
    __syncthreads();
    of_thread[threadIdx.x] = sums;
    __syncthreads();
    for (int c = threadIdx.x; c < channels; c += blockDim.x) {
      Sum sum = 0;
      for (int other = 0; other < slots; ++other)
        sum += of_thread[other * lanes + c / kValues][c % kValues];
      to[c] = sum;
    }
  }
};

template <class T, bool kPacked>
__global__ void __launch_bounds__(kMostThreads) residual_kernel(const ResidualJob job, int lanes) {
  using Sum = Accumulator<T>;
  const Place<T, kPacked> place(job.channels, lanes);
  const int rows = job.rows.live(), stride = gridDim.x * place.slots;
  int row = blockIdx.x * place.slots + place.slot;
  auto next_x = place.fetch(job.x, row, rows), next_branch = place.fetch(job.branch, row, rows);
  const auto weight = place.parameter(job.norm.weight, 1), bias = place.parameter(job.norm.bias, 0);
  const auto branch_weight = place.parameter(job.branch_norm.weight, 1),
             branch_bias = place.parameter(job.branch_norm.bias, 0);
  const RowScales<Sum> scales(job.drop);
  const Sum eps = job.norm.eps, branch_eps = job.branch_norm.eps;
  for (; row - place.slot < rows; row += stride) {
    auto x = next_x.values(), branch = next_branch.values();
    next_x = place.fetch(job.x, row + stride, rows);
    next_branch = place.fetch(job.branch, row + stride, rows);
    if (job.branch_norm.present) place.normalize(branch, branch_eps, branch_weight, branch_bias);
    const Sum scale = scales[row];
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) x[v] += scale * branch[v];
    const auto total = converted<T>(x);
    if (row < rows) place.store(job.total, row, total);
    if (!job.norm.present) continue;
    x = converted<Sum>(total);  // as the backward pass will read it
    place.normalize(x, eps, weight, bias);
    if (row < rows) place.store(job.normed, row, converted<T>(x));
  }
  place.clear_spare_rows(job.total, job.rows);
  place.clear_spare_rows(job.normed, job.rows);
}

template <class T, bool kPacked>
__global__ void __launch_bounds__(kMostThreads, 1)
    residual_grad_kernel(const ResidualGradJob job, int lanes) {
  using Sum = Accumulator<T>;
  const Place<T, kPacked> place(job.channels, lanes);
  const int rows = job.rows.live(), stride = gridDim.x * place.slots;
  struct Row {
    Fetched<T> grad_normed, total, grad_total, branch;
  };
  const auto fetch = [&](int row) {
    return Row{place.fetch(job.grad_normed, row, rows), place.fetch(job.total, row, rows),
               place.fetch(job.grad_total, row, rows), place.fetch(job.branch, row, rows)};
  };
  int row = blockIdx.x * place.slots + place.slot;
  Row next = fetch(row);
  const auto weight = place.parameter(job.norm.weight, 1),
             branch_weight = place.parameter(job.branch_norm.weight, 1);
  Values<Sum> sums[kNormParameters] = {};
  const RowScales<Sum> scales(job.drop);
  const Sum eps = job.norm.eps, branch_eps = job.branch_norm.eps;
  for (; row - place.slot < rows; row += stride) {
    const bool live = row < rows;  // the others are zeros, which an eps of 0 would turn into NaN
    const Row given = next;
    next = fetch(row + stride);
    Values<Sum> grad = {};
    if (job.norm.present) {
      grad = given.grad_normed.values();
      place.normalize_backward(grad, given.total.values(), live ? eps : 1, weight, sums[kWeight],
                               sums[kBias]);
    }
    const auto grad_total = given.grad_total.values();
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) grad[v] += grad_total[v];
    if (live) place.store(job.grad_x, row, converted<T>(grad));
    if (!job.grad_branch) continue;
    const Sum scale = scales[row];
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) grad[v] *= scale;
    if (job.branch_norm.present)
      place.normalize_backward(grad, given.branch.values(), live ? branch_eps : 1, branch_weight,
                               sums[kBranchWeight], sums[kBranchBias]);
    if (live) place.store(job.grad_branch, row, converted<T>(grad));
  }
  place.clear_spare_rows(job.grad_x, job.rows);
  place.clear_spare_rows(job.grad_branch, job.rows);
  Sum* partials = static_cast<Sum*>(job.partials) + blockIdx.x * kNormParameters * job.channels;
  MMS_UNROLL
  for (int i = 0; i < kNormParameters; ++i)
    if (job.grad_parameters[i].data) place.write_partial(sums[i], partials + i * job.channels);
}

struct Grid {
  int lanes = 1, threads, blocks;

  Grid(const ResidualShape& shape, int most_blocks) {
    while (lanes * kValues < shape.channels) lanes *= 2;
    threads = std::max(kBlock, lanes);
    blocks = int(std::min<int64_t>(most_blocks, ceil_div(shape.rows.capacity, threads / lanes)));
  }
};

// Calls body(T(), packed). float64 is not worth a second build.
template <class Body>
void dispatch_rows(const ResidualShape& shape, std::initializer_list<const void*> addresses,
                   Body body) {
  bool packed = shape.channels % kValues == 0;
  for (const void* address : addresses) packed &= uintptr_t(address) % 16 == 0;
  dispatch_floating(shape.dtype, [&](auto zero) {
    if constexpr (sizeof zero < sizeof(double))
      if (packed) return body(zero, std::true_type());
    body(zero, std::false_type());
  });
}

}  // namespace

void add_layer_norm(const Context& context, const ResidualJob& job) {
  const Grid grid(job, 2 * context.multiprocessors);
  if (!grid.blocks) return;
  dispatch_rows(job, {job.x, job.branch, job.total, job.normed}, [&](auto zero, auto packed) {
    residual_kernel<decltype(zero), packed()>
        <<<grid.blocks, grid.threads, 0, stream_of(context)>>>(job, grid.lanes);
  });
}

void add_layer_norm_backward(const Context& context, const ResidualGradJob& job) {
  const Grid grid(job, job.parts);
  Totals totals{job.partials, grid.blocks, kNormParameters * job.channels};
  bool learns = false;
  for (int i = 0; i < kNormParameters; ++i) {
    totals.vectors[i] = job.grad_parameters[i], totals.lengths[i] = job.channels;
    learns |= bool(job.grad_parameters[i].data);
  }
  dispatch_rows(
      job, {job.branch, job.total, job.grad_total, job.grad_normed, job.grad_x, job.grad_branch},
      [&](auto zero, auto packed) {
        using T = decltype(zero);
        if (grid.blocks)
          residual_grad_kernel<T, packed()>
              <<<grid.blocks, grid.threads, 0, stream_of(context)>>>(job, grid.lanes);
        if (learns) launch_totals<Accumulator<T>>(context, totals);
      });
}

}  // namespace mmsparse::cuda
