// Both kernels stream chunks through a ring in shared memory, and multiply them with mma.sync.
// Rows there are 16 bytes longer than their values, which keeps ldmatrix free of bank conflicts.
#include "common/warp.cuh"
#include "conv/ptx.cuh"
#include "rows/linear.h"
#include "rows/totals.cuh"

namespace mmsparse::cuda {
namespace {

constexpr int kStages = 3;

template <class Body>
void dispatch_16_bit(DType dtype, Body body) {
  dtype == DType::Float16 ? body(__half()) : body(__nv_bfloat16());
}

// Weight gradients. Four warps take a square tile of the weight, and every `parts`th chunk of rows.
template <int kTile>
struct GradTile {
  static constexpr int kThreads = 128, kRows = 4096 / kTile, kPitch = 2 * kTile + 16;
  static constexpr int kOperandBytes = kRows * kPitch, kBytes = kStages * 2 * kOperandBytes;
};

template <class T, int kTile>
__global__ void __launch_bounds__(128) linear_grads_kernel(const LinearGradJob job) {
  using Tile = GradTile<kTile>;
  constexpr int kSegments = kTile / 8, kBlocks = kTile / 32;  // of 16 by 16, along a warp's side
  constexpr uint32_t kOnes = std::is_same_v<T, __half> ? 0x3c003c00 : 0x3f803f80;
  extern __shared__ __align__(16) char ring[];
  if constexpr (kHasTensorCores<T>) {
    const int across = ceil_div(job.inputs, kTile), rows = job.rows.live();
    const int first_output = blockIdx.x / across * kTile, first_input = blockIdx.x % across * kTile;
    const int stride = gridDim.y * Tile::kRows;

    const auto fetch = [&](int first_row, int stage) {
      const int segment = threadIdx.x % kSegments;
      const auto copy = [&](int operand, const void* matrix, int width, int first_column) {
        const int column = first_column + 8 * segment;
        MMS_UNROLL
        for (int i = 0; i < Tile::kRows * kSegments / Tile::kThreads; ++i) {
          const int row = (i * Tile::kThreads + threadIdx.x) / kSegments;
          copy_segment(shared_address(ring) + (2 * stage + operand) * Tile::kOperandBytes +
                           row * Tile::kPitch + 16 * segment,
                       row_address(static_cast<const char*>(matrix) + 2 * column, first_row + row,
                                   2 * width),
                       first_row + row < rows && column < width);
        }
      };
      if (first_row < rows) {
        copy(0, job.grad, job.outputs, first_output);
        copy(1, job.x, job.inputs, first_input);
      }
      commit_copies();
    };

    const int lane = lane_index(), warp = threadIdx.x / kWarp;
    const int own_output = warp / 2 * kTile / 2, own_input = warp % 2 * kTile / 2;
    const bool sums_bias = first_input + own_input == 0;
    const char* grad =
        ring + (lane % 8 + lane / 16 * 8) * Tile::kPitch + 2 * (own_output + lane / 8 % 2 * 8);
    const char* x =
        ring + Tile::kOperandBytes + lane % 16 * Tile::kPitch + 2 * (own_input + lane / 16 * 8);
    float sums[kBlocks][2 * kBlocks][4] = {}, bias_sums[kBlocks][4] = {};

    int row = blockIdx.y * Tile::kRows;
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(row + stage * stride, stage);
    for (int stage = 0; row < rows; row += stride, stage = (stage + 1) % kStages) {
      wait_copies<kStages - 2>();
      __syncthreads();
      fetch(row + (kStages - 1) * stride, (stage + kStages - 1) % kStages);
      MMS_UNROLL
      for (int k = 0; k < Tile::kRows; k += 16) {
        const int at = 2 * stage * Tile::kOperandBytes + k * Tile::kPitch;
        uint32_t a[kBlocks][4], b[4];
        MMS_UNROLL
        for (int m = 0; m < kBlocks; ++m) load_matrices<true>(a[m], grad + at + 32 * m);
        MMS_UNROLL
        for (int n = 0; n < kBlocks; ++n) {
          load_matrices<true>(b, x + at + 32 * n);
          MMS_UNROLL
          for (int m = 0; m < kBlocks; ++m) {
            mma<T, false>(sums[m][2 * n], a[m], b[0], b[1]);
            mma<T, false>(sums[m][2 * n + 1], a[m], b[2], b[3]);
          }
        }
        if (sums_bias) {
          MMS_UNROLL
          for (int m = 0; m < kBlocks; ++m) mma<T, false>(bias_sums[m], a[m], kOnes, kOnes);
        }
      }
    }

    float* partial = job.partials + int64_t(blockIdx.y) * job.outputs * (job.inputs + 1);
    MMS_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int output = first_output + own_output + 8 * i + lane / 4;
      if (output >= job.outputs) break;
      MMS_UNROLL
      for (int n = 0; n < 2 * kBlocks; ++n) {
        const int input = first_input + own_input + 8 * n + lane % 4 * 2;
        const float* pair = sums[i / 2][n] + i % 2 * 2;
        if (input < job.inputs)
          store_pack(partial + output * job.inputs + input, Pack<float, 2>{pair[0], pair[1]});
      }
      if (sums_bias && lane % 4 == 0)
        partial[job.outputs * job.inputs + output] = bias_sums[i / 2][i % 2 * 2];
    }
  }
}

// Larger tiles read less, but leave more partial sums to add up.
int grad_tile(const LinearShape& shape) {
  return shape.inputs * shape.outputs > 128 * 128 ? 128 : 64;
}

int grad_tiles(const LinearShape& shape) {
  return ceil_div(shape.inputs, grad_tile(shape)) * ceil_div(shape.outputs, grad_tile(shape));
}

// The GELU and its derivative. erfc is from Abramowitz and Stegun (7.1.26), good to 1.5e-7.
__device__ __forceinline__ void gelu(float x, float& value, float& slope) {
  float t, bell;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(t) : "f"(1 + 0.23164189f * fabsf(x)));
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(bell) : "f"(-0.72134752f * x * x));
  const float series =
      0.12741479f + t * (-0.14224837f + t * (0.71070687f + t * (-0.72657601f + t * 0.53070271f)));
  const float tail = t * series * bell, share = x > 0 ? 1 - tail : tail;
  value = x * share;
  slope = share + 0.39894228f * x * bell;
}

// The hidden layer. A block keeps 128 hidden units, and takes tiles of 128 rows in turn.
constexpr int kHiddenTile = 128, kChunk = 32, kChunkPitch = 2 * kChunk + 16;
constexpr int kChunkBytes = kHiddenTile * kChunkPitch, kHiddenBytes = kStages * 2 * kChunkBytes;

// The unit that takes a column of the tile. In this order, a lane's results are eight neighbours.
__device__ __forceinline__ int unit_at(int column) {
  return column / 32 * 32 + column % 8 / 2 * 8 + column / 8 % 4 * 2 + column % 2;
}

template <class T, bool kBackward, int kBlocks>
__global__ void __launch_bounds__(512 / kBlocks, 2) gelu_hidden_kernel(const HiddenJob job) {
  constexpr int kThreads = 512 / kBlocks;
  extern __shared__ __align__(16) char ring[];
  __shared__ __align__(16) float bias[kHiddenTile];
  if constexpr (kHasTensorCores<T>) {
    const int rows = job.rows.live(), stride = gridDim.y * kHiddenTile;
    const int first_unit = blockIdx.x * kHiddenTile;

    // Fetching runs ahead of the products, from one into the next and from tile to tile.
    int next_row = blockIdx.y * kHiddenTile, next_input = 0, next_stage = 0;
    bool next_is_grad = false;
    const auto fetch = [&] {
      if (next_row < rows) {
        const int segment = threadIdx.x % 4, input = next_input + 8 * segment;
        const char* x = static_cast<const char*>(next_is_grad ? job.grad : job.x) + 2 * input;
        const char* weight =
            static_cast<const char*>(next_is_grad ? job.next_weight : job.weight) + 2 * input;
        MMS_UNROLL
        for (int i = 0; i < 4 * kHiddenTile / kThreads; ++i) {
          const int place = (i * kThreads + threadIdx.x) / 4;
          const int row = next_row + place, unit = first_unit + unit_at(place);
          const uint32_t to = shared_address(ring) + next_stage * 2 * kChunkBytes +
                              place * kChunkPitch + 16 * segment;
          copy_segment(to, row_address(x, row, 2 * job.inputs), row < rows && input < job.inputs);
          copy_segment(to + kChunkBytes, row_address(weight, unit, 2 * job.inputs),
                       unit < job.outputs && input < job.inputs);
        }
        next_stage = (next_stage + 1) % kStages;
        if ((next_input += kChunk) >= job.inputs) {
          next_input = 0, next_is_grad = kBackward && !next_is_grad;
          if (!next_is_grad) next_row += stride;
        }
      }
      commit_copies();
    };
    for (int stage = 0; stage < kStages - 1; ++stage) fetch();
    if (threadIdx.x < kHiddenTile) {
      const int unit = first_unit + threadIdx.x;
      bias[threadIdx.x] = unit < job.outputs ? read_channel(job.bias, unit, 0.f) : 0.f;
    }
    __syncthreads();

    const int lane = lane_index(), warp = threadIdx.x / kWarp;
    const int own_row = warp / 2 * 16 * kBlocks, own_column = warp % 2 * 64;
    const char* a_rows = ring + (own_row + lane % 16) * kChunkPitch + lane / 16 * 16;
    const char* b_rows = ring + kChunkBytes +
                         (own_column + lane % 8 + lane / 16 * 8) * kChunkPitch + lane / 8 % 2 * 16;
    float sums[kBlocks][8][4];
    int stage = 0;
    const auto multiply = [&] {
      for (int input = 0; input < job.inputs; input += kChunk, stage = (stage + 1) % kStages) {
        wait_copies<kStages - 2>();
        __syncthreads();
        fetch();
        MMS_UNROLL
        for (int k = 0; k < kChunk; k += 16) {
          const int at = stage * 2 * kChunkBytes + 2 * k;
          uint32_t a[kBlocks][4], b[4];
          MMS_UNROLL
          for (int m = 0; m < kBlocks; ++m)
            load_matrices<false>(a[m], a_rows + at + 16 * m * kChunkPitch);
          MMS_UNROLL
          for (int n = 0; n < 4; ++n) {
            load_matrices<false>(b, b_rows + at + 16 * n * kChunkPitch);
            MMS_UNROLL
            for (int m = 0; m < kBlocks; ++m) {
              mma<T, false>(sums[m][2 * n], a[m], b[0], b[1]);
              mma<T, false>(sums[m][2 * n + 1], a[m], b[2], b[3]);
            }
          }
        }
      }
    };
    // A lane has two runs of eight units in each of its rows.
    const auto sum_of = [&](int row, int run, int v) -> float& {
      return sums[row / 2][4 * run + v / 2][row % 2 * 2 + v % 2];
    };
    const auto each_run = [&](auto visit) {
      MMS_UNROLL
      for (int i = 0; i < 4 * kBlocks; ++i) visit(i / 2, i % 2);
    };
    const int own_unit = own_column + lane % 4 * 8;

    for (int first_row = blockIdx.y * kHiddenTile; first_row < rows; first_row += stride) {
      const auto store = [&](void* matrix, int i, int run, const Pack<T, 8>& values) {
        const int row = first_row + own_row + 8 * i + lane / 4;
        const int unit = first_unit + own_unit + 32 * run;
        if (row < rows && unit < job.outputs)
          store_pack(static_cast<T*>(matrix) + int64_t(row) * job.outputs + unit, values);
      };
      each_run([&](int row, int run) {
        const auto start = load_pack<8>(bias + own_unit + 32 * run);
        MMS_UNROLL
        for (int v = 0; v < 8; ++v) sum_of(row, run, v) = start[v];
      });
      multiply();
      Pack<__half2, 4> slopes[2 * kBlocks][2];
      each_run([&](int row, int run) {
        Pack<T, 8> values;
        float value[8], slope[8];
        MMS_UNROLL
        for (int v = 0; v < 8; ++v) {
          gelu(sum_of(row, run, v), value[v], slope[v]);
          values[v] = T(value[v]), sum_of(row, run, v) = 0;
        }
        MMS_UNROLL
        for (int v = 0; v < 4; ++v)
          slopes[row][run][v] = __floats2half2_rn(slope[2 * v], slope[2 * v + 1]);
        store(job.hidden, row, run, values);
      });
      if constexpr (kBackward) {
        multiply();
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
  }
}

}  // namespace

bool has_linear_kernels(DType dtype) {
  if (dtype != DType::BFloat16) return dtype == DType::Float16;
  cudaFuncAttributes built;  // code for sm_75 may be running on a later card
  check(cudaFuncGetAttributes(&built, linear_grads_kernel<__nv_bfloat16, 64>));
  return built.ptxVersion >= 80;
}

int linear_grad_parts(const Context& context, const LinearShape& shape) {
  constexpr int kLeastRows = 256;
  const int blocks = 2 * context.multiprocessors;
  return std::min<int64_t>(std::max(1, blocks / grad_tiles(shape)),
                           ceil_div(shape.rows.capacity, kLeastRows));
}

void linear_grads(const Context& context, const LinearGradJob& job) {
  const dim3 grid(grad_tiles(job), job.parts);
  if (job.parts)
    dispatch_16_bit(job.dtype, [&](auto zero) {
      using T = decltype(zero);
      if (grad_tile(job) == 128)
        launch_with_shared<linear_grads_kernel<T, 128>>(context, grid, 128, GradTile<128>::kBytes,
                                                        job);
      else
        launch_with_shared<linear_grads_kernel<T, 64>>(context, grid, 128, GradTile<64>::kBytes,
                                                       job);
    });
  const int weights = job.outputs * job.inputs;
  launch_totals<float>(context, {job.partials,
                                 job.parts,
                                 weights + job.outputs,
                                 {job.grad_weight, job.grad_bias},
                                 {weights, job.outputs}});
}

void gelu_hidden(const Context& context, const HiddenJob& job) {
  const int across = ceil_div(job.outputs, kHiddenTile);
  const dim3 grid(across, std::min<int64_t>(ceil_div(job.rows.capacity, kHiddenTile),
                                            std::max(1, 2 * context.multiprocessors / across)));
  if (!grid.y) return;
  dispatch_16_bit(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (job.grad)
      launch_with_shared<gelu_hidden_kernel<T, true, 2>>(context, grid, 256, kHiddenBytes, job);
    else
      launch_with_shared<gelu_hidden_kernel<T, false, 2>>(context, grid, 256, kHiddenBytes, job);
  });
}

}  // namespace mmsparse::cuda
