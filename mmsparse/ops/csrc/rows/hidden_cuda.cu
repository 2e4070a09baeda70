// The hidden layer on mma.sync. Chunks of rows and of weights stream through a ring in shared
// memory, whose rows are 16 bytes longer than their values to keep ldmatrix free of bank conflicts.
#include "conv/ptx.cuh"
#include "rows/hidden.cuh"

namespace mmsparse::cuda {
namespace {

constexpr int kStages = 3, kTileRows = kHiddenUnits, kChunk = 32, kPitch = 2 * kChunk + 16;
constexpr int kOperandBytes = kTileRows * kPitch, kStageBytes = 2 * kOperandBytes;

template <class T, bool kBackward>
__global__ void __launch_bounds__(kBlock, 2) gelu_hidden_kernel(const HiddenJob job) {
  extern __shared__ __align__(16) char ring[];
  __shared__ __align__(16) float bias[kHiddenUnits];
  if constexpr (kHasTensorCores<T>) {
    const int rows = job.rows.live(), stride = gridDim.y * kTileRows;
    HiddenCursor<kBackward> next{int(blockIdx.y) * kTileRows};
    const auto fetch = [&](int stage) {
      if (next.row < rows) {
        const int segment = threadIdx.x % 4, input = next.input + 8 * segment;
        const char* x = static_cast<const char*>(next.in_grad ? job.grad : job.x) + 2 * input;
        const char* weight =
            static_cast<const char*>(next.in_grad ? job.next_weight : job.weight) + 2 * input;
        MMS_UNROLL
        for (int i = 0; i < 4 * kTileRows / kBlock; ++i) {
          const int place = (i * kBlock + threadIdx.x) / 4;
          const int row = next.row + place, unit = blockIdx.x * kHiddenUnits + unit_at(place);
          const uint32_t to =
              shared_address(ring) + stage * kStageBytes + place * kPitch + 16 * segment;
          copy_segment(to, row_address(x, row, 2 * job.inputs), row < rows && input < job.inputs);
          copy_segment(to + kOperandBytes, row_address(weight, unit, 2 * job.inputs),
                       unit < job.outputs && input < job.inputs);
        }
        next.advance(job, kChunk, stride);
      }
      commit_copies();
    };
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage);
    read_hidden_bias(job, bias);
    __syncthreads();

    // A warp takes 32 rows and 64 units.
    const int lane = lane_index(), warp = threadIdx.x / kWarp;
    const int own_row = warp / 2 * 32, own_column = warp % 2 * 64;
    const char* a_rows = ring + (own_row + lane % 16) * kPitch + lane / 16 * 16;
    const char* b_rows =
        ring + kOperandBytes + (own_column + lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 16;
    int stage = 0;
    const auto multiply = [&](float (&sums)[64], bool) {
      for (int input = 0; input < job.inputs; input += kChunk, stage = (stage + 1) % kStages) {
        wait_copies<kStages - 2>();
        __syncthreads();
        fetch((stage + kStages - 1) % kStages);
        MMS_UNROLL
        for (int k = 0; k < kChunk; k += 16) {
          const int at = stage * kStageBytes + 2 * k;
          uint32_t a[2][4], b[4];
          MMS_UNROLL
          for (int m = 0; m < 2; ++m) load_matrices<false>(a[m], a_rows + at + 16 * m * kPitch);
          MMS_UNROLL
          for (int n = 0; n < 4; ++n) {
            load_matrices<false>(b, b_rows + at + 16 * n * kPitch);
            MMS_UNROLL
            for (int m = 0; m < 2; ++m) {
              mma<T, false>(sums + 32 * m + 8 * n, a[m], b[0], b[1]);
              mma<T, false>(sums + 32 * m + 8 * n + 4, a[m], b[2], b[3]);
            }
          }
        }
      }
    };
    for (int row = blockIdx.y * kTileRows; row < rows; row += stride)
      hidden_tile<T, kBackward, 4>(job, bias, rows, row + own_row, own_column, multiply);
  }
}

}  // namespace

void gelu_hidden(const Context& context, const HiddenJob& job) {
  if (!job.rows.capacity) return;
#ifdef MMS_WITH_WGMMA
  if (context.wgmma && gelu_hidden_wgmma(context, job)) return;
#endif
  const dim3 grid = hidden_grid(job, 2 * context.multiprocessors, kTileRows);
  dispatch_hidden(job, [&](auto zero, auto backward) {
    launch_with_shared<gelu_hidden_kernel<decltype(zero), backward()>>(context, grid, kBlock,
                                                                       kStages * kStageBytes, job);
  });
}

}  // namespace mmsparse::cuda
