// Brings operands into the form that the GEMM kernels need, and picks the kernel family.
#include "common/carver.h"
#include "conv/implicit_gemm.cuh"
#include "conv/pair_gemm.cuh"

namespace mmsparse::cuda {
namespace {

bool uses_wgmma(const Context& context, DType dtype) {
  return context.wgmma && size_of(dtype) == 2;
}

// Copies (rows, channels) of any type into rows of whole segments, a segment a thread.
template <class T>
__global__ void pad_rows_kernel(const Matrix from, DType from_dtype, const Matrix to) {
  constexpr int kValues = 16 / sizeof(T);
  const int segments = to.channels / kValues;
  const int64_t row = item_index() / segments;
  const int channel = (item_index() - row * segments) * kValues;
  if (row >= to.rows) return;
  const int64_t start = row * from.channels + channel;
  Pack<T, kValues> segment;
  if (from_dtype == DType::Float32 && from.channels == to.channels &&
      uintptr_t(from.data) % 16 == 0) {
    const auto values = load_pack<kValues>(static_cast<const float*>(from.data) + start);
    MMS_UNROLL
    for (int i = 0; i < kValues; ++i) segment[i] = T(values[i]);
  } else {
    MMS_UNROLL
    for (int i = 0; i < kValues; ++i)
      segment[i] =
          T(channel + i < from.channels ? load_as<Accumulator<T>>(from.data, from_dtype, start + i)
                                        : 0);
  }
  store_pack(static_cast<T*>(to.data) + row * to.channels + channel, segment);
}

// to[input, k, output] = from[output, k or its mirror, input], in tiles of 64 outputs by 32 inputs.
// `plain` is optional, and gets `from` in the new type.
template <class T, class From>
__global__ void transpose_weight_kernel(const Weight from, bool mirrored, const Weight to,
                                        T* plain) {
  __shared__ Accumulator<T> tile[64][33];
  const int from_k = mirrored ? from.volume - 1 - blockIdx.z : blockIdx.z;
  constexpr int kValues = 16 / sizeof(T), kWarps = kBlock / 32;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int first_input = blockIdx.x * 32, first_output = blockIdx.y * 64;
  From held[64 / kWarps] = {};
  MMS_UNROLL
  for (int i = 0; i < 64 / kWarps; ++i) {
    const int output = first_output + i * kWarps + warp, input = first_input + lane;
    if (output < from.outputs && input < from.inputs)
      held[i] = static_cast<const From*>(
          from.data)[(output * from.volume + from_k) * from.inputs + input];
  }
  MMS_UNROLL
  for (int i = 0; i < 64 / kWarps; ++i) tile[i * kWarps + warp][lane] = Accumulator<From>(held[i]);
  __syncthreads();
  for (int i = threadIdx.x; plain && i < 32 * 64 / kValues; i += kBlock) {
    const int output = i / (32 / kValues), input = i % (32 / kValues) * kValues;
    Pack<T, kValues> segment;
    MMS_UNROLL
    for (int j = 0; j < kValues; ++j) segment[j] = T(tile[output][input + j]);
    const int place =
        ((first_output + output) * from.volume + from_k) * from.inputs + first_input + input;
    if (first_output + output < from.outputs && first_input + input < from.inputs)
      store_pack(plain + place, segment);
  }
  for (int i = threadIdx.x; i < 32 * 64 / kValues; i += kBlock) {
    const int input = i / (64 / kValues), output = i % (64 / kValues) * kValues;
    Pack<T, kValues> segment;
    MMS_UNROLL
    for (int j = 0; j < kValues; ++j) segment[j] = T(tile[output + j][input]);
    const int place =
        ((first_input + input) * to.volume + blockIdx.z) * to.inputs + first_output + output;
    if (first_input + input < to.outputs && first_output + output < to.inputs)
      store_pack(static_cast<T*>(to.data) + place, segment);
  }
}

// Adds up each offset's partial sums in a fixed order. A thread takes two inputs of every
// blockDim.y-th partial sum.
template <class Sum>
__global__ void add_partials_kernel(const PairGemm gemm) {
  __shared__ Pack<Sum, 2> shares[kBlock];
  const Weight& result = gemm.job.result;
  const unsigned inputs = gemm.job.features.channels, size = gemm.job.grad.channels * inputs;
  const unsigned cell = (blockIdx.x * blockDim.x + threadIdx.x) * 2, k = blockIdx.y;
  const unsigned output = cell / inputs, input = cell % inputs;
  const bool inside = output < result.outputs && input < result.inputs;
  const int end = inside ? gemm.first_splits[k + 1] : 0;
  Sum first = 0, second = 0;
  for (int split = gemm.first_splits[k] + threadIdx.y; split < end; split += 8 * blockDim.y) {
    Pack<Sum, 2> held[8] = {};
    MMS_UNROLL
    for (int i = 0; i < 8; ++i)
      if (const int64_t own = split + i * blockDim.y; own < end)
        held[i] = load_pack<2>(static_cast<const Sum*>(gemm.partials) + own * size + cell);
    MMS_UNROLL
    for (int i = 0; i < 8; ++i) first += held[i][0], second += held[i][1];
  }
  if (blockDim.y > 1) {
    shares[threadIdx.y * blockDim.x + threadIdx.x] = {{first, second}};
    __syncthreads();
    if (threadIdx.y) return;
    for (int other = blockDim.x + threadIdx.x; other < kBlock; other += blockDim.x)
      first += shares[other][0], second += shares[other][1];
  }
  if (!inside) return;
  const int place = (output * result.volume + k) * result.inputs + input;
  store_as(result.data, result.dtype, place, first);
  if (input + 1 < result.inputs) store_as(result.data, result.dtype, place + 1, second);
}

template <class T>
__global__ void trim_rows_kernel(const Matrix from, const Matrix to) {
  const int64_t cell = item_index(), row = cell / to.channels;
  if (row < to.rows)
    static_cast<T*>(to.data)[cell] =
        static_cast<const T*>(from.data)[cell + row * (from.channels - to.channels)];
}

int whole_segments(int channels, DType dtype) {
  return int(round_up(channels, 16 / size_of(dtype)));
}

// `matrix` as whole, aligned segments of `dtype`: itself, or a copy. Without a workspace, this
// only reserves room for the copy. So do the functions below.
Matrix segmented(const Context& context, const Matrix& matrix, DType stored, DType dtype,
                 Carver& carver, int channel_multiple = 1) {
  Matrix copy{nullptr, matrix.rows,
              whole_segments(round_up(matrix.channels, channel_multiple), dtype)};
  if (stored == dtype && copy.channels == matrix.channels && uintptr_t(matrix.data) % 16 == 0)
    return matrix;
  const int64_t bytes = int64_t(copy.rows) * copy.channels * size_of(dtype);
  copy.data = carver.take(bytes);
  if (carver.workspace)
    dispatch_floating(dtype, [&](auto zero) {
      launch_items(context, pad_rows_kernel<decltype(zero)>, bytes / 16, matrix, stored, copy);
    });
  return copy;
}

Weight staged_weight(const Context& context, const ConvJob& job, Carver& carver) {
  const Weight& from = job.weight;
  Weight to{nullptr, job.dtype, job.out.channels, from.volume,
            whole_segments(job.features.channels, job.dtype)};
  if (job.use == WeightUse::Plain) {
    const Matrix rows{from.data, from.outputs * from.volume, from.inputs};
    to.data = segmented(context, rows, from.dtype, job.dtype, carver).data;
    return to;
  }
  to.data = carver.take(int64_t(to.outputs) * to.volume * to.inputs * size_of(job.dtype));
  if (carver.workspace)
    transpose_weight(context, from, job.use == WeightUse::Mirrored, to, nullptr);
  return to;
}

ConvJob staged(const Context& context, ConvJob job, Carver& carver) {
  job.weight = staged_weight(context, job, carver);
  job.features = segmented(context, job.features, job.dtype, job.dtype, carver);
  Matrix& out = job.out;
  if (job.residual)
    job.residual = segmented(context, {const_cast<void*>(job.residual), out.rows, out.channels},
                             job.dtype, job.dtype, carver, kOutputMultiple)
                       .data;
  if (out.channels % kOutputMultiple || uintptr_t(out.data) % 16) {
    out.channels = int(round_up(out.channels, kOutputMultiple));
    out.data = carver.take(int64_t(out.rows) * out.channels * size_of(job.dtype));
  }
  return job;
}

void multiply(const Context& context, const ConvJob& job) {
#ifdef MMS_WITH_WGMMA
  if (uses_wgmma(context, job.dtype))
    return job.tiles.masks ? listed_gemm_wgmma(context, job) : implicit_gemm_wgmma(context, job);
#endif
  implicit_gemm_mma(context, job);
}

PairGemm staged(const Context& context, WeightGradJob job, Carver& carver, PairGemmKernel& kernel) {
  job.features = segmented(context, job.features, job.dtype, job.dtype, carver);
  job.grad = segmented(context, job.grad, job.dtype, job.dtype, carver);
#ifdef MMS_WITH_WGMMA
  if (uses_wgmma(context, job.dtype)) kernel = choose_pair_gemm_wgmma(context, job);
#endif
  if (!uses_wgmma(context, job.dtype)) kernel = choose_pair_gemm_mma(context, job);
  const int64_t partial_bytes =
      int64_t(job.grad.channels) * job.features.channels * size_of(accumulator_of(job.dtype));
  return {job, kernel.splits, carver.take<int>(job.result.volume + 1),
          carver.take(kernel.splits * partial_bytes)};
}

}  // namespace

void transpose_weight(const Context& context, const Weight& from, bool mirrored, const Weight& to,
                      void* plain) {
  const dim3 grid(ceil_div(to.outputs, 32), ceil_div(to.inputs, 64), to.volume);
  dispatch_floating(to.dtype, [&](auto zero) {
    dispatch_floating(from.dtype, [&](auto stored) {
      using T = decltype(zero);
      transpose_weight_kernel<T, decltype(stored)>
          <<<grid, kBlock, 0, stream_of(context)>>>(from, mirrored, to, static_cast<T*>(plain));
    });
  });
}

int64_t conv_workspace_bytes(const Context& context, const ConvJob& job) {
  Carver carver;
  staged(context, job, carver);
  return carver.used;
}

void conv(const Context& context, const ConvJob& job, char* workspace) {
  Carver carver{workspace};
  const ConvJob ready = staged(context, job, carver);
  multiply(context, ready);
  if (ready.out.data == job.out.data) return;
  dispatch_floating(job.dtype, [&](auto zero) {
    launch_items(context, trim_rows_kernel<decltype(zero)>,
                 int64_t(job.out.rows) * job.out.channels, ready.out, job.out);
  });
}

int64_t weight_grad_workspace_bytes(const Context& context, const WeightGradJob& job) {
  Carver carver;
  PairGemmKernel kernel;
  staged(context, job, carver, kernel);
  return carver.used;
}

void weight_grad(const Context& context, const WeightGradJob& job, char* workspace) {
  Carver carver{workspace};
  PairGemmKernel kernel;
  const PairGemm gemm = staged(context, job, carver, kernel);
  kernel.launch(context, gemm);
  // A small weight has many partial sums, and too few cells to fill the card by itself.
  const int64_t threads = int64_t(job.result.outputs) * gemm.job.features.channels / 2;
  int ways = 1;
  while (ways < 16 && threads * job.result.volume * ways < 1024 * context.multiprocessors)
    ways *= 2;
  const dim3 block(kBlock / ways, ways), grid(ceil_div(threads, block.x), job.result.volume);
  const auto add =
      job.dtype == DType::Float64 ? add_partials_kernel<double> : add_partials_kernel<float>;
  add<<<grid, block, 0, stream_of(context)>>>(gemm);
}

}  // namespace mmsparse::cuda
