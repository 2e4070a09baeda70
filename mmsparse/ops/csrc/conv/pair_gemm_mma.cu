// The weight gradient on mma.sync, for every card from sm_75 on and every type.
#include "conv/pair_gemm.cuh"
#include "conv/products.cuh"

namespace mmsparse::cuda {
namespace {

// A square tile on four warps. They quarter a wide tile, and share out the pairs of a narrow one.
template <class T_, Products kProducts, int kWidth, int kHalfPairs, int kStages_>
struct MmaCore : SyncCore {
  using T = T_;
  using Sum = Accumulator<T>;
  static constexpr int kOutputs = kWidth, kInputs = kWidth, kStages = kStages_, kThreads = 128;
  static constexpr int kBlocks = kWidth <= 32 ? 5 : kWidth == 64 ? 3 : 2;
  static constexpr int kPairs = kHalfPairs * 2 / sizeof(T);
  static constexpr bool kQuartered = kWidth > 32;
  static constexpr int kWarpWidth = kQuartered ? kWidth / 2 : kWidth,
                       kWarpPairs = kQuartered ? kPairs : kPairs / 4;
  static constexpr int kPitch = kWidth + 8;  // in values; free of bank conflicts
  static constexpr int kStageBytes = 2 * kPairs * kPitch * sizeof(T);

  static constexpr bool kSkips = false;
  // With ordinary instructions, a thread's channels are runs that it reads at once.
  static constexpr int kOutputRun = std::min(4, kWarpWidth / 8), kInputRun = 4;

  Sum sums[kWarpWidth / 16][kWarpWidth / 2] = {};
  const char* stages;

  __device__ explicit MmaCore(const char* stages) : stages(stages) {}

  static __device__ __forceinline__ int grad_place(int pair, int segment) {
    return pair * kPitch * sizeof(T) + segment * 16;
  }
  static __device__ __forceinline__ int feature_place(int pair, int segment) {
    return grad_place(kPairs + pair, segment);
  }
  static __device__ __forceinline__ int first_output() {
    return kQuartered ? threadIdx.x / 64 * kWarpWidth : 0;
  }
  static __device__ __forceinline__ int first_input() {
    return kQuartered ? threadIdx.x / 32 % 2 * kWarpWidth : 0;
  }

  // The nth of a thread's outputs and inputs, within its warp's.
  static __device__ __forceinline__ int own_output(int n) {
    if constexpr (kOnTensorCores<T, kProducts>) return n * 8 + threadIdx.x % 32 / 4;
    return (n / kOutputRun * 8 + fma_lane() / 4) * kOutputRun + n % kOutputRun;
  }
  static __device__ __forceinline__ int own_input(int n) {
    if constexpr (kOnTensorCores<T, kProducts>) return n / 2 * 8 + threadIdx.x % 4 * 2 + n % 2;
    return (n / kInputRun * 4 + fma_lane() % 4) * kInputRun + n % kInputRun;
  }

  __device__ __forceinline__ void multiply(int stage) {
    const T* own = reinterpret_cast<const T*>(stages + stage) +
                   (kQuartered ? 0 : threadIdx.x / 32 * kWarpPairs * kPitch);
    const T *grad = own + first_output(), *features = own + kPairs * kPitch + first_input();
    if constexpr (kOnTensorCores<T, kProducts>) {
      MMS_UNROLL
      for (int pair = 0; pair < kWarpPairs; pair += 32 / sizeof(T))
        on_tensor_cores(grad + pair * kPitch, features + pair * kPitch, threadIdx.x % 32);
    } else {
#pragma unroll(kProducts == Products::Fma ? 4 : 1)
      for (int pair = 0; pair < kWarpPairs; ++pair)
        with_fma(grad + pair * kPitch, features + pair * kPitch);
    }
  }

  // Four 8-channel by 16-byte blocks, transposed, from `from` at these (pair half, channel half)s.
  template <bool kPairsFirst>
  static __device__ __forceinline__ void load_blocks(uint32_t (&to)[4], const T* from, int lane) {
    const auto place = [](int block) {
      return (kPairsFirst ? block % 2 : block / 2) * (16 / int(sizeof(T))) * kPitch +
             (kPairsFirst ? block / 2 : block % 2) * 8;
    };
    if constexpr (sizeof(T) == 2) {
      load_matrices<true>(
          to, reinterpret_cast<const char*>(from + place(lane / 8) + lane % 8 * kPitch));
    } else {
      MMS_UNROLL
      for (int block = 0; block < 4; ++block)
        to[block] = __float_as_uint(from[place(block) + lane % 4 * kPitch + lane / 4]);
    }
  }

  __device__ __forceinline__ void on_tensor_cores(const T* grad, const T* features, int lane) {
    constexpr bool kExact = kProducts == Products::ThreeTf32;
    uint32_t a[kWarpWidth / 16][4], b[4];
    MMS_UNROLL
    for (int m = 0; m < kWarpWidth / 16; ++m) load_blocks<false>(a[m], grad + m * 16, lane);
    MMS_UNROLL
    for (int n = 0; n < kWarpWidth; n += 16) {
      load_blocks<true>(b, features + n, lane);
      MMS_UNROLL
      for (int m = 0; m < kWarpWidth / 16; ++m) {
        mma<T, kExact>(sums[m] + n / 2, a[m], b[0], b[1]);
        mma<T, kExact>(sums[m] + n / 2 + 4, a[m], b[2], b[3]);
      }
    }
  }

  __device__ __forceinline__ void with_fma(const T* grad, const T* features) {
    Pack<T, kOutputRun> a[kWarpWidth / 8 / kOutputRun];
    MMS_UNROLL
    for (int m = 0; m < kWarpWidth / 8; m += kOutputRun)
      a[m / kOutputRun] = load_pack<kOutputRun>(grad + own_output(m));
    MMS_UNROLL
    for (int first = 0; first < kWarpWidth / 4; first += kInputRun) {
      const auto b = load_pack<kInputRun>(features + own_input(first));
      MMS_UNROLL
      for (int i = 0; i < kWarpWidth / 8 * kInputRun; ++i) {
        const int m = i / kInputRun, n = first + i % kInputRun;
        sums[m / 2][n / 2 * 4 + m % 2 * 2 + n % 2] +=
            Sum(a[m / kOutputRun][m % kOutputRun]) * Sum(b[i % kInputRun]);
      }
    }
  }

  // Calls visit(output, input, sum, the next input's sum) over the tile.
  template <class Visit>
  __device__ __forceinline__ void for_each_two(char* spare, Visit visit) const {
    static_assert(kQuartered || 4 * kWidth * kWidth * sizeof(Sum) <= kStages * kStageBytes);
    auto* shares = reinterpret_cast<Pack<Sum, 2>(*)[kWidth * kWidth / 2]>(spare);
    if constexpr (!kQuartered) __syncthreads();
    MMS_UNROLL
    for (int m = 0; m < kWarpWidth / 16; ++m) {
      MMS_UNROLL
      for (int i = 0; i < kWarpWidth / 2; i += 2) {
        const int output = first_output() + own_output(m * 2 + i / 2 % 2),
                  input = first_input() + own_input(i / 4 * 2);
        if constexpr (kQuartered)
          visit(output, input, sums[m][i], sums[m][i + 1]);
        else
          shares[threadIdx.x / 32][(output * kWidth + input) / 2] = {{sums[m][i], sums[m][i + 1]}};
      }
    }
    if constexpr (!kQuartered) {
      __syncthreads();
      for (int i = threadIdx.x; i < kWidth * kWidth / 2; i += kThreads) {
        const auto total = [&](int j) {
          return shares[0][i][j] + shares[1][i][j] + shares[2][i][j] + shares[3][i][j];
        };
        visit(2 * i / kWidth, 2 * i % kWidth, total(0), total(1));
      }
    }
  }
};

template <class T, Products kProducts>
PairGemmKernel choose_typed(const Context& context, const WeightGradJob& job) {
  const int widest = std::max(job.features.channels, job.grad.channels);
  const int narrowest = std::min(job.features.channels, job.grad.channels);
  if constexpr (sizeof(T) == 2 || kProducts == Products::Fma) {
    if (widest <= 16) return pair_gemm_kernel_for<MmaCore<T, kProducts, 16, 128, 3>>(context, job);
    if (narrowest > 64)
      return pair_gemm_kernel_for<MmaCore<T, kProducts, 128, 32, 3>>(context, job);
  }
  if constexpr (sizeof(T) <= 4)
    if (widest > 32) return pair_gemm_kernel_for<MmaCore<T, kProducts, 64, 64, 3>>(context, job);
  return pair_gemm_kernel_for<MmaCore<T, kProducts, 32, 64, 4>>(context, job);
}

}  // namespace

PairGemmKernel choose_pair_gemm_mma(const Context& context, const WeightGradJob& job) {
  if (job.dtype == DType::Float32 && !job.tf32)
    return exact_float32_products(context) == Products::Fma
               ? choose_typed<float, Products::Fma>(context, job)
               : choose_typed<float, Products::ThreeTf32>(context, job);
  PairGemmKernel kernel;
  dispatch_floating(job.dtype, [&](auto zero) {
    kernel = choose_typed<decltype(zero), Products::Native>(context, job);
  });
  return kernel;
}

}  // namespace mmsparse::cuda
