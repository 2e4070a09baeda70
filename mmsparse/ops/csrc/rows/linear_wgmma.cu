// The gradients of a wide layer on Hopper's wgmma. A block takes a tile of the weight and every
// `parts`th chunk of rows, and each of its warpgroups takes 64 outputs.
#include "common/warp.cuh"
#include "conv/wgmma.cuh"
#include "rows/linear.h"

namespace mmsparse::cuda {
namespace {

constexpr int kThreads = kWgmmaGradOutputs / 64 * 128, kRows = kThreads / 8, kStages = 4;
constexpr int kGradPanels = kWgmmaGradOutputs / 64, kPanels = kGradPanels + kWgmmaGradInputs / 64;
constexpr int kPanelBytes = kRows * 128;  // 64 columns of a chunk

struct Shared {
  char ring[kStages][kPanels][kPanelBytes];
  uint32_t ones[kThreads];  // 16 rows of a panel, whose product with grad is the bias's gradient
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1) linear_grads_wgmma_kernel(const LinearGradJob job) {
  using Core = AsyncCore<1>;
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int across = ceil_div(job.inputs, kWgmmaGradInputs), rows = job.rows.live();
  const int first_output = blockIdx.x / across * kWgmmaGradOutputs;
  const int first_input = blockIdx.x % across * kWgmmaGradInputs, stride = gridDim.y * kRows;

  const int place = threadIdx.x / 8, segment = threadIdx.x % 8;
  const auto fetch = [&](int first_row, int stage) {
    const int row = first_row + place;
    const uint32_t to = shared_address(shared.ring[stage]) + swizzled(place, segment);
    const auto copy = [&](int panel, const void* matrix, int width, int first_column) {
      const int column = first_column + 8 * segment;
      copy_segment(to + panel * kPanelBytes,
                   row_address(static_cast<const char*>(matrix) + 2 * column, row, 2 * width),
                   row < rows && column < width);
    };
    if (first_row < rows) {
      MMS_UNROLL
      for (int panel = 0; panel < kPanels; ++panel)
        panel < kGradPanels
            ? copy(panel, job.grad, job.outputs, first_output + 64 * panel)
            : copy(panel, job.x, job.inputs, first_input + 64 * (panel - kGradPanels));
    }
    commit_copies();
  };
  int row = blockIdx.y * kRows;
  for (int stage = 0; stage < kStages - 1; ++stage) fetch(row + stage * stride, stage);
  shared.ones[threadIdx.x] = std::is_same_v<T, __half> ? 0x3c003c00 : 0x3f803f80;

  const uint32_t grad = matrix_descriptor(shared.ring[0][threadIdx.x / 128], kPanelBytes);
  const uint32_t x = matrix_descriptor(shared.ring[0][kGradPanels], kPanelBytes);
  const uint32_t ones = matrix_descriptor(reinterpret_cast<const char*>(shared.ones));
  const bool sums_bias = first_input == 0 && job.grad_bias.data;
  float sums[kWgmmaGradInputs / 2] = {}, bias_sums[8] = {};
  for (int stage = 0; row < rows; row += stride, stage = (stage + 1) % kStages) {
    wait_copies<kStages - 2>();
    Core::publish_copies();
    __syncthreads();
    const uint32_t at = stage * (kPanels * kPanelBytes / 16);
    Core::pin(sums), Core::pin(bias_sums);
    Core::begin_products();
    MMS_UNROLL
    for (int k = 0; k < kRows; k += 16)
      wgmma<T, kWgmmaGradInputs, true>(sums, grad + at + 8 * k, x + at + 8 * k);
    Core::commit_products();
    if (sums_bias) {
      Core::begin_products();
      MMS_UNROLL
      for (int k = 0; k < kRows; k += 16) wgmma<T, 16, true>(bias_sums, grad + at + 8 * k, ones);
      Core::commit_products();
    }
    fetch(row + (kStages - 1) * stride, (stage + kStages - 1) % kStages);
    Core::wait_products<0>();
    Core::pin(sums), Core::pin(bias_sums);
  }

  float* partial = job.partials + int64_t(blockIdx.y) * job.outputs * (job.inputs + 1);
  MMS_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int output = first_output + threadIdx.x / kWarp * 16 + 8 * half + lane_index() / 4;
    if (output >= job.outputs) break;
    MMS_UNROLL
    for (int n = 0; n < kWgmmaGradInputs / 8; ++n) {
      const int input = first_input + 8 * n + lane_index() % 4 * 2, at = 4 * n + 2 * half;
      if (input < job.inputs)
        store_pack(partial + output * job.inputs + input, Pack<float, 2>{sums[at], sums[at + 1]});
    }
    if (sums_bias && lane_index() % 4 == 0)
      partial[job.outputs * job.inputs + output] = bias_sums[2 * half];
  }
}

}  // namespace

void linear_partials_wgmma(const Context& context, const LinearGradJob& job, int tiles) {
  const dim3 grid(tiles, job.parts);
  if (job.dtype == DType::Float16)
    launch_with_shared<linear_grads_wgmma_kernel<__half>>(context, grid, kThreads, sizeof(Shared),
                                                          job);
  else
    launch_with_shared<linear_grads_wgmma_kernel<__nv_bfloat16>>(context, grid, kThreads,
                                                                 sizeof(Shared), job);
}

}  // namespace mmsparse::cuda
