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
  __device__ __forceinline__ Values<T> load(const void* matrix, int row, int rows) const {
    Values<T> values = {};
    if (!matrix || row >= rows) return values;
    const T* from = static_cast<const T*>(matrix) + int64_t(row) * channels + channel;
    if constexpr (kPacked) {
      if (has(0)) values = load_pack<kValues>(from);
    } else {
      MMS_UNROLL
      for (int v = 0; v < kValues; ++v)
        if (has(v)) values[v] = from[v];
    }
    return values;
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

  // The mean over a row, from each thread's sum. The whole block must call it.
  __device__ __forceinline__ Sum mean(Sum sum) const {
    MMS_UNROLL
    for (int step = 1; step < kWarp; step *= 2)
      if (step < lanes) sum += __shfl_xor_sync(kAllLanes, sum, step);
    if (lanes > kWarp) {
      __shared__ Sum of_warp[kMostThreads / kWarp];
      __syncthreads();
      if (lane_index() == 0) of_warp[threadIdx.x / kWarp] = sum;
      __syncthreads();
      sum = 0;
#pragma unroll 1
      for (int warp = 0; warp < lanes / kWarp; ++warp) sum += of_warp[slot * lanes / kWarp + warp];
    }
    return sum * share;
  }

  // Gives the row a mean of 0 and a variance of 1, and returns the factor that did so.
  __device__ __forceinline__ Sum standardize(Values<Sum>& x, Sum eps) const {
    Sum sum = 0, squares = 0;
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) sum += x[v];
    const Sum centre = mean(sum);
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) x[v] = has(v) ? x[v] - centre : 0, squares += x[v] * x[v];
    const Sum inverse_std = rsqrt(mean(squares) + eps);
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) x[v] *= inverse_std;
    return inverse_std;
  }

  __device__ __forceinline__ void normalize(Values<Sum>& x, Sum eps, const Values<Sum>& weight,
                                            const Values<Sum>& bias) const {
    standardize(x, eps);
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) x[v] = x[v] * weight[v] + bias[v];
  }

  // Turns `grad` into the gradient of the norm's input `x`.
  __device__ __forceinline__ void normalize_backward(Values<Sum>& grad, Values<Sum> x, Sum eps,
                                                     const Values<Sum>& weight,
                                                     Values<Sum>& grad_weight,
                                                     Values<Sum>& grad_bias) const {
    const Sum inverse_std = standardize(x, eps);
    Sum constant = 0, slope = 0;
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) {
      grad_weight[v] += grad[v] * x[v], grad_bias[v] += grad[v];
      grad[v] *= weight[v];
      constant += grad[v], slope += grad[v] * x[v];
    }
    constant = mean(constant), slope = mean(slope);
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) grad[v] = (grad[v] - constant - x[v] * slope) * inverse_std;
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

template <class To, class From>
__device__ __forceinline__ Values<To> converted(const Values<From>& from) {
  Values<To> to;
  MMS_UNROLL
  for (int v = 0; v < kValues; ++v) to[v] = To(from[v]);
  return to;
}

// Threads past the last row work on zeros, which an eps of 0 would turn into NaN.
template <class Sum>
__device__ __forceinline__ Sum eps_of(const LayerNorm& norm, bool live) {
  return live ? Sum(norm.eps) : Sum(1);
}

template <class T, bool kPacked>
__global__ void __launch_bounds__(kMostThreads) residual_kernel(const ResidualJob job, int lanes) {
  using Sum = Accumulator<T>;
  const Place<T, kPacked> place(job.channels, lanes);
  const int rows = job.rows.live(), stride = gridDim.x * place.slots;
  int row = blockIdx.x * place.slots + place.slot;
  auto next_x = place.load(job.x, row, rows), next_branch = place.load(job.branch, row, rows);
  const auto weight = place.parameter(job.norm.weight, 1), bias = place.parameter(job.norm.bias, 0);
  const auto branch_weight = place.parameter(job.branch_norm.weight, 1),
             branch_bias = place.parameter(job.branch_norm.bias, 0);
  for (; row - place.slot < rows; row += stride) {
    auto x = converted<Sum>(next_x), branch = converted<Sum>(next_branch);
    next_x = place.load(job.x, row + stride, rows);
    next_branch = place.load(job.branch, row + stride, rows);
    if (job.branch_norm.present)
      place.normalize(branch, Sum(job.branch_norm.eps), branch_weight, branch_bias);
    const Sum scale = Sum(job.drop.scale(row));
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) x[v] += scale * branch[v];
    const auto total = converted<T>(x);
    if (row < rows) place.store(job.total, row, total);
    if (!job.norm.present) continue;
    x = converted<Sum>(total);  // as the backward pass will read it
    place.normalize(x, Sum(job.norm.eps), weight, bias);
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
    Values<T> grad_normed, total, grad_total, branch;
  };
  const auto load = [&](int row) {
    return Row{place.load(job.grad_normed, row, rows), place.load(job.total, row, rows),
               place.load(job.grad_total, row, rows), place.load(job.branch, row, rows)};
  };
  int row = blockIdx.x * place.slots + place.slot;
  Row next = load(row);
  const auto weight = place.parameter(job.norm.weight, 1),
             branch_weight = place.parameter(job.branch_norm.weight, 1);
  Values<Sum> sums[kNormParameters] = {};
  for (; row - place.slot < rows; row += stride) {
    const Row given = next;
    next = load(row + stride);
    Values<Sum> grad = {};
    if (job.norm.present) {
      grad = converted<Sum>(given.grad_normed);
      place.normalize_backward(grad, converted<Sum>(given.total), eps_of<Sum>(job.norm, row < rows),
                               weight, sums[kWeight], sums[kBias]);
    }
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) grad[v] += Sum(given.grad_total[v]);
    if (row < rows) place.store(job.grad_x, row, converted<T>(grad));
    if (!job.grad_branch) continue;
    const Sum scale = Sum(job.drop.scale(row));
    MMS_UNROLL
    for (int v = 0; v < kValues; ++v) grad[v] *= scale;
    if (job.branch_norm.present)
      place.normalize_backward(grad, converted<Sum>(given.branch),
                               eps_of<Sum>(job.branch_norm, row < rows), branch_weight,
                               sums[kBranchWeight], sums[kBranchBias]);
    if (row < rows) place.store(job.grad_branch, row, converted<T>(grad));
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
