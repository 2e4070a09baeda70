// The gradients of a weight and a bias. Chunks of rows stream through a ring in shared memory.
// Rows there are 16 bytes longer than their values, which keeps ldmatrix free of bank conflicts.
#include "common/warp.cuh"
#include "conv/ptx.cuh"
#include "rows/linear.h"
#include "rows/totals.cuh"

namespace mmsparse::cuda {
namespace {

constexpr int kStages = 3;

// Four warps take a square tile of the weight, and every `parts`th chunk of rows.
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
struct Tiling {
  bool large, wgmma;
  int tiles;

  Tiling(const Context& context, const LinearShape& shape)
      : large(shape.inputs * shape.outputs > 128 * 128), wgmma(large && context.wgmma) {
    const int side = large ? 128 : 64;
    tiles = ceil_div(shape.inputs, wgmma ? kWgmmaGradInputs : side) *
            ceil_div(shape.outputs, wgmma ? kWgmmaGradOutputs : side);
  }
};

void launch_partials(const Context& context, const LinearGradJob& job) {
  const Tiling tiling(context, job);
#ifdef MMS_WITH_WGMMA
  if (tiling.wgmma) return linear_partials_wgmma(context, job, tiling.tiles);
#endif
  const dim3 grid(tiling.tiles, job.parts);
  const auto launch = [&](auto zero) {
    using T = decltype(zero);
    if (tiling.large)
      launch_with_shared<linear_grads_kernel<T, 128>>(context, grid, 128, GradTile<128>::kBytes,
                                                      job);
    else
      launch_with_shared<linear_grads_kernel<T, 64>>(context, grid, 128, GradTile<64>::kBytes, job);
  };
  job.dtype == DType::Float16 ? launch(__half()) : launch(__nv_bfloat16());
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
  const Tiling tiling(context, shape);
  const int blocks = (tiling.wgmma ? 1 : 2) * context.multiprocessors;
  return std::min<int64_t>(std::max(1, blocks / tiling.tiles),
                           ceil_div(shape.rows.capacity, kLeastRows));
}

void linear_grads(const Context& context, const LinearGradJob& job) {
  if (job.parts) launch_partials(context, job);
  const int weights = job.outputs * job.inputs;
  launch_totals<float>(context, {job.partials,
                                 job.parts,
                                 weights + job.outputs,
                                 {job.grad_weight, job.grad_bias},
                                 {weights, job.outputs}});
}

}  // namespace mmsparse::cuda
