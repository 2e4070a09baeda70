// What the two kernels of an MLP's hidden layer share: all but how they multiply.
#pragma once

#include "common/warp.cuh"
#include "rows/linear.h"

namespace mmsparse::cuda {

constexpr int kHiddenUnits = 128;  // that a block keeps while it takes tiles of rows in turn

// The unit that takes a column of a tile. In this order, a lane's sums are runs of eight units.
__device__ __forceinline__ int unit_at(int column) {
  return column / 32 * 32 + column % 8 / 2 * 8 + column / 8 % 4 * 2 + column % 2;
}

__device__ __forceinline__ float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The GELU and its derivative, to within 1.1e-5: far below the rounding of 16-bit values. The
// polynomial is a fit to the logarithm of the normal distribution's tail.
__device__ __forceinline__ void gelu(float x, float& value, float& slope) {
  const float size = fabsf(x);
  float exponent = -0.00041511035f;
  MMS_UNROLL
  for (float term : {0.006675402f, -0.050880124f, -0.46077577f, -1.1506689f, -1.f})
    exponent = exponent * size + term;
  const float tail = power_of_two(exponent);
  const float density = power_of_two(-0.72134752f * x * x - 1.3257481f);
  value = fmaxf(x, 0) - size * tail;
  const float at_minus_size = tail - size * density;
  slope = x > 0 ? 1 - at_minus_size : at_minus_size;
}

__device__ __forceinline__ void read_hidden_bias(const HiddenJob& job, float* bias) {
  const int unit = blockIdx.x * kHiddenUnits + threadIdx.x;
  if (threadIdx.x < kHiddenUnits)
    bias[threadIdx.x] = unit < job.outputs ? read_channel(job.bias, unit, 0.f) : 0.f;
}

// The order in which chunks are fetched, which runs ahead of the products: x, then any grad, and
// so on to the next tile.
template <bool kBackward>
struct HiddenCursor {
  int row, input = 0;
  bool in_grad = false;

  __device__ __forceinline__ void advance(const HiddenJob& job, int chunk, int stride) {
    if ((input += chunk) < job.inputs) return;
    input = 0, in_grad = kBackward && !in_grad;
    if (!in_grad) row += stride;
  }
};

// A warp's part of one tile: 8 * kRows rows from `first_row`, and the block's units from
// `first_column` that go with those in 64 sums a lane. multiply(sums, false) adds x @ weight.T, and
// multiply(sums, true) adds grad @ next_weight.T, both in the layout of mma.
template <class T, bool kBackward, int kRows, class Multiply>
__device__ __forceinline__ void hidden_tile(const HiddenJob& job, const float* bias, int rows,
                                            int first_row, int first_column, Multiply multiply) {
  constexpr int kRuns = 8 / kRows;
  const int own_column = first_column + lane_index() % 4 * 8;
  float sums[64];
  const auto sum_of = [&](int row, int run, int v) -> float& {
    return sums[(row / 2 * 4 * kRuns + 4 * run + v / 2) * 4 + row % 2 * 2 + v % 2];
  };
  const auto each_run = [&](auto visit) {
    MMS_UNROLL
    for (int i = 0; i < 8; ++i) visit(i / kRuns, i % kRuns);
  };
  const auto store = [&](void* matrix, int own_row, int run, const Pack<T, 8>& values) {
    const int row = first_row + 8 * own_row + lane_index() / 4;
    const int unit = blockIdx.x * kHiddenUnits + own_column + 32 * run;
    if (row < rows && unit < job.outputs)
      store_pack(static_cast<T*>(matrix) + int64_t(row) * job.outputs + unit, values);
  };

  each_run([&](int row, int run) {
    const auto start = load_pack<8>(bias + own_column + 32 * run);
    MMS_UNROLL
    for (int v = 0; v < 8; ++v) sum_of(row, run, v) = start[v];
  });
  multiply(sums, false);
  __half2 slopes[kRows][kRuns][4];
  each_run([&](int row, int run) {
    Pack<T, 8> values;
    float value, slope[8];
    MMS_UNROLL
    for (int v = 0; v < 8; ++v) {
      gelu(sum_of(row, run, v), value, slope[v]);
      values[v] = T(value), sum_of(row, run, v) = 0;
    }
    MMS_UNROLL
    for (int v = 0; v < 8; v += 2)
      slopes[row][run][v / 2] = __floats2half2_rn(slope[v], slope[v + 1]);
    store(job.hidden, row, run, values);
  });
  if constexpr (kBackward) {
    multiply(sums, true);
    each_run([&](int row, int run) {
      Pack<T, 8> values;
      MMS_UNROLL
      for (int v = 0; v < 8; ++v) {
        const __half2 pair = slopes[row][run][v / 2];
        values[v] = T(sum_of(row, run, v) * (v % 2 ? __high2float(pair) : __low2float(pair)));
      }
      store(job.grad_before, row, run, values);
    });
  }
}

// Calls body(T(), backward).
template <class Body>
void dispatch_hidden(const HiddenJob& job, Body body) {
  const auto typed = [&](auto zero) {
    job.grad ? body(zero, std::true_type()) : body(zero, std::false_type());
  };
  job.dtype == DType::Float16 ? typed(__half()) : typed(__nv_bfloat16());
}

// One wave of `blocks`, or fewer where they would have no `block_rows` to take.
inline dim3 hidden_grid(const HiddenJob& job, int blocks, int block_rows) {
  const int across = ceil_div(job.outputs, kHiddenUnits);
  return dim3(across, std::min<int64_t>(ceil_div(job.rows.capacity, block_rows),
                                        std::max(1, blocks / across)));
}

// False if the weights are too wide for it.
bool gelu_hidden_wgmma(const Context& context, const HiddenJob& job);

}  // namespace mmsparse::cuda
