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

// to[input, k, output] = from[output, k or its mirror, input], in tiles of 32 x 32.
template <class T>
__global__ void transpose_weight_kernel(const Weight from, bool mirrored, const Weight to) {
  __shared__ Accumulator<T> tile[32][33];
  const int x = threadIdx.x % 32, k = blockIdx.z, first_input = blockIdx.x * 32,
            first_output = blockIdx.y * 32;
  const int from_k = mirrored ? from.volume - 1 - k : k;
  MMS_UNROLL
  for (int y = threadIdx.x / 32; y < 32; y += kBlock / 32) {
    const bool inside = first_output + y < from.outputs && first_input + x < from.inputs;
    const int place = ((first_output + y) * from.volume + from_k) * from.inputs + first_input + x;
    tile[y][x] = inside ? load_as<Accumulator<T>>(from.data, from.dtype, place) : 0;
  }
  __syncthreads();
  MMS_UNROLL
  for (int y = threadIdx.x / 32; y < 32; y += kBlock / 32)
    if (first_input + y < to.outputs && first_output + x < to.inputs)
      static_cast<T*>(to.data)[((first_input + y) * to.volume + k) * to.inputs + first_output + x] =
          T(tile[x][y]);
}

// Adds up each offset's partial sums, in a fixed order, two inputs a thread.
template <class Sum>
__global__ void add_partials_kernel(const PairGemm gemm) {
  const Weight& result = gemm.job.result;
  const unsigned inputs = gemm.job.features.channels, size = gemm.job.grad.channels * inputs;
  const unsigned cell = item_index() * 2, k = blockIdx.y, output = cell / inputs,
                 input = cell % inputs;
  if (output >= result.outputs || input >= result.inputs) return;
  const int end = gemm.first_splits[k + 1];
  Sum first = 0, second = 0;
#pragma unroll 8
  for (int split = gemm.first_splits[k]; split < end; ++split) {
    const auto two =
        load_pack<2>(static_cast<const Sum*>(gemm.partials) + int64_t(split) * size + cell);
    first += two[0], second += two[1];
  }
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
  const dim3 grid(ceil_div(to.outputs, 32), ceil_div(to.inputs, 32), to.volume);
  if (carver.workspace)
    dispatch_floating(job.dtype, [&](auto zero) {
      transpose_weight_kernel<decltype(zero)>
          <<<grid, kBlock, 0, stream_of(context)>>>(from, job.use == WeightUse::Mirrored, to);
    });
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

int64_t conv_workspace_bytes(const Context& context, const ConvJob& job) {
  Carver carver;
  staged(context, job, carver);
  return carver.used;
}

void conv(const Context& context, const ConvJob& job, char* workspace) {
  Carver carver{workspace};
  const ConvJob ready = staged(context, job, carver);
#ifdef MMS_WITH_WGMMA
  if (uses_wgmma(context, job.dtype)) implicit_gemm_wgmma(context, ready);
#endif
  if (!uses_wgmma(context, job.dtype)) implicit_gemm_mma(context, ready);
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
  const dim3 grid(ceil_div(int64_t(job.result.outputs) * gemm.job.features.channels / 2, kBlock),
                  job.result.volume);
  const auto add =
      job.dtype == DType::Float64 ? add_partials_kernel<double> : add_partials_kernel<float>;
  add<<<grid, kBlock, 0, stream_of(context)>>>(gemm);
}

}  // namespace mmsparse::cuda
