// The hidden layer on Hopper's wgmma. A block's weights stay in shared memory. Each warpgroup
// streams rows through a ring of its own, so that one multiplies while another takes the GELU.
#include "conv/wgmma.cuh"
#include "rows/hidden.cuh"

namespace mmsparse::cuda {
namespace {

constexpr int kGroups = 4, kGroupThreads = 128, kTileRows = 64, kChunk = 64, kStages = 3;
constexpr int kStageBytes = kTileRows * 128, kPanelBytes = kHiddenUnits * 128, kMostPanels = 8;

struct Shared {
  char panels[kMostPanels][kPanelBytes];  // a chunk of the weights in each
  char rings[kGroups][kStages][kStageBytes];
  float bias[kHiddenUnits];
};

template <class T, bool kBackward>
__global__ void __launch_bounds__(kGroups* kGroupThreads, 1)
    gelu_hidden_wgmma_kernel(const HiddenJob job) {
  using Core = AsyncCore<0>;
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int rows = job.rows.live(), stride = gridDim.y * kGroups * kTileRows;
  const int group = __shfl_sync(kAllLanes, threadIdx.x / kGroupThreads, 0);
  const int first_row = (group * gridDim.y + blockIdx.y) * kTileRows;
  const int chunks = ceil_div(job.inputs, kChunk), segment = threadIdx.x % 8;

  for (int panel = 0; panel < chunks * (1 + kBackward); ++panel) {
    const int input = panel % chunks * kChunk + 8 * segment;
    const char* weight = static_cast<const char*>(panel < chunks ? job.weight : job.next_weight);
    for (int column = threadIdx.x / 8; column < kHiddenUnits; column += blockDim.x / 8) {
      const int unit = blockIdx.x * kHiddenUnits + unit_at(column);
      copy_segment(shared_address(shared.panels[panel]) + swizzled(column, segment),
                   row_address(weight + 2 * input, unit, 2 * job.inputs),
                   unit < job.outputs && input < job.inputs);
    }
  }
  commit_copies();

  const int place = threadIdx.x % kGroupThreads / 8;
  const uint32_t own_segment = shared_address(shared.rings[group]) + swizzled(place, segment);
  HiddenCursor<kBackward> next{first_row};
  const auto fetch = [&](int stage) {
    if (next.row < rows) {
      const int input = next.input + 8 * segment;
      const char* x = static_cast<const char*>(next.in_grad ? job.grad : job.x) + 2 * input;
      MMS_UNROLL
      for (int ahead = 0; ahead < kTileRows; ahead += kGroupThreads / 8) {
        const int row = next.row + place + ahead;
        copy_segment(own_segment + stage * kStageBytes + ahead * 128,
                     row_address(x, row, 2 * job.inputs), row < rows && input < job.inputs);
      }
      next.advance(job, kChunk, stride);
    }
    commit_copies();
  };
  for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage);
  read_hidden_bias(job, shared.bias);
  wait_copies<kStages - 1>();
  Core::publish_copies();
  __syncthreads();

  const uint32_t ring = matrix_descriptor(shared.rings[group][0]);
  const uint32_t panels = matrix_descriptor(shared.panels[0]);
  int stage = 0;
  const auto multiply = [&](float (&sums)[64], bool of_grad) {
    for (int chunk = 0; chunk < chunks; ++chunk, stage = (stage + 1) % kStages) {
      wait_copies<kStages - 2>();
      Core::publish_copies();
      asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(kGroupThreads) : "memory");
      Core::pin(sums);
      Core::begin_products();
      MMS_UNROLL
      for (int k = 0; k < 8; k += 2)
        wgmma<T, kHiddenUnits, false>(sums, ring + stage * (kStageBytes / 16) + k,
                                      panels + (of_grad * chunks + chunk) * (kPanelBytes / 16) + k);
      Core::commit_products();
      fetch((stage + kStages - 1) % kStages);
      Core::wait_products<0>();
      Core::pin(sums);
    }
  };
  const int own_row = threadIdx.x % kGroupThreads / kWarp * 16;
  for (int row = first_row; row < rows; row += stride)
    hidden_tile<T, kBackward, 2>(job, shared.bias, rows, row + own_row, 0, multiply);
}

}  // namespace

bool gelu_hidden_wgmma(const Context& context, const HiddenJob& job) {
  if (ceil_div(job.inputs, kChunk) * (job.grad ? 2 : 1) > kMostPanels) return false;
  const dim3 grid = hidden_grid(job, context.multiprocessors, kTileRows);
  dispatch_hidden(job, [&](auto zero, auto backward) {
    launch_with_shared<gelu_hidden_wgmma_kernel<decltype(zero), backward()>>(
        context, grid, kGroups * kGroupThreads, sizeof(Shared), job);
  });
  return true;
}

}  // namespace mmsparse::cuda
