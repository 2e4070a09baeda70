// The weight gradient on Hopper's wgmma, for 16-bit types. A warpgroup takes 64 output channels.
#include "conv/pair_gemm.cuh"
#include "conv/wgmma.cuh"

namespace mmsparse::cuda {
namespace {

template <class T_, int kOutputs_, int kInputs_, int kPairs_, int kStages_, int kInFlight>
struct WgmmaCore : AsyncCore<kInFlight> {
  using T = T_;
  static constexpr int kOutputs = kOutputs_, kInputs = kInputs_, kPairs = kPairs_,
                       kStages = kStages_;
  static constexpr int kThreads = kOutputs / 64 * 128;
  static constexpr int kPanelBytes = kPairs * 128;  // 64 channels of every pair
  static constexpr int kStageBytes = (kOutputs + kInputs) / 64 * kPanelBytes;
  static constexpr int kBlocks =
      std::max(1, std::min((227 << 10) / (kStages * kStageBytes + kPairRing * kPairs * 8 + 1040),
                           65536 / (kThreads * (kInputs / 2 + 48))));

  static constexpr bool kSkips = false;

  float sums[1][kInputs / 2] = {};
  const uint32_t grad, features;

  static __device__ __forceinline__ int grad_place(int pair, int segment) {
    return segment / 8 * kPanelBytes + swizzled(pair, segment % 8);
  }
  static __device__ __forceinline__ int feature_place(int pair, int segment) {
    return kOutputs / 64 * kPanelBytes + grad_place(pair, segment);
  }

  __device__ explicit WgmmaCore(const char* stages)
      : grad(matrix_descriptor(stages + threadIdx.x / 128 * kPanelBytes, kPanelBytes)),
        features(matrix_descriptor(stages + kOutputs / 64 * kPanelBytes, kPanelBytes)) {}

  __device__ __forceinline__ void multiply(uint32_t stage) {
    this->begin_products();
    MMS_UNROLL
    for (int pair = 0; pair < kPairs; pair += 16)
      wgmma<T, kInputs, true>(sums[0], grad + stage / 16 + pair * 128 / 16,
                              features + stage / 16 + pair * 128 / 16);
    this->commit_products();
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_two(char*, Visit visit) const {
    const int lane = threadIdx.x % 32, first_output = threadIdx.x / 32 * 16 + lane / 4;
    MMS_UNROLL
    for (int i = 0; i < kInputs / 2; i += 2)
      visit(first_output + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2, sums[0][i], sums[0][i + 1]);
  }
};

// For kWidth channels or fewer. Several pairs lie side by side in a row of 64 channels, so that
// copies and products are of full width. Their sums are the blocks on the diagonal.
template <class T, int kWidth, int kRows, int kStages>
struct PackedCore : WgmmaCore<T, 64, 64, kRows, kStages, 0> {
  using Whole = WgmmaCore<T, 64, 64, kRows, kStages, 0>;
  using Whole::Whole;
  static constexpr int kAbreast = 64 / kWidth;
  static constexpr int kOutputs = kWidth, kInputs = kWidth, kPairs = kRows * kAbreast;

  static __device__ __forceinline__ int grad_place(int pair, int segment) {
    return Whole::grad_place(pair / kAbreast, pair % kAbreast * (kWidth / 8) + segment);
  }
  static __device__ __forceinline__ int feature_place(int pair, int segment) {
    return Whole::kPanelBytes + grad_place(pair, segment);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_two(char* spare, Visit visit) const {
    auto* blocks = reinterpret_cast<float2(*)[kWidth * kWidth / 2]>(spare);
    __syncthreads();
    Whole::for_each_two(spare, [&](int output, int input, float first, float second) {
      if (output / kWidth == input / kWidth)
        blocks[output / kWidth][(output % kWidth * kWidth + input % kWidth) / 2] = {first, second};
    });
    __syncthreads();
    for (int i = threadIdx.x; i < kWidth * kWidth / 2; i += Whole::kThreads) {
      float first = 0, second = 0;
      MMS_UNROLL
      for (int block = 0; block < kAbreast; ++block)
        first += blocks[block][i].x, second += blocks[block][i].y;
      visit(2 * i / kWidth, 2 * i % kWidth, first, second);
    }
  }
};

template <class T, int kOutputs, int kInputs, int kPairs, int kStages, int kInFlight = 0>
PairGemmKernel kernel(const Context& context, const WeightGradJob& job) {
  return pair_gemm_kernel_for<WgmmaCore<T, kOutputs, kInputs, kPairs, kStages, kInFlight>>(context,
                                                                                           job);
}

// Chosen by timing every layer of the benchmark networks. Wide tiles gather each row less often,
// and small ones write less in partial sums. Channels that a tile lacks cost no memory traffic.
template <class T>
PairGemmKernel choose_typed(const Context& context, const WeightGradJob& job) {
  const int inputs = job.features.channels, outputs = job.grad.channels;
  const bool few_pairs = job.lists.capacity < 1500 * context.multiprocessors;
  if (std::max(inputs, outputs) <= 16)
    return pair_gemm_kernel_for<PackedCore<T, 16, 64, 4>>(context, job);
  if (std::max(inputs, outputs) <= 32)
    return pair_gemm_kernel_for<PackedCore<T, 32, 64, 4>>(context, job);
  if (std::min(inputs, outputs) <= 64 || (few_pairs && outputs <= 128))
    return kernel<T, 64, 64, 128, 3>(context, job);
  if (inputs % 256 == 0 && !few_pairs) return kernel<T, 128, 256, 64, 4, 1>(context, job);
  if (inputs == 192) return kernel<T, 128, 192, 64, 5, 1>(context, job);
  return kernel<T, 128, 128, 64, 3>(context, job);
}

}  // namespace

PairGemmKernel choose_pair_gemm_wgmma(const Context& context, const WeightGradJob& job) {
  return job.dtype == DType::Float16 ? choose_typed<__half>(context, job)
                                     : choose_typed<__nv_bfloat16>(context, job);
}

}  // namespace mmsparse::cuda
