// The implicit GEMM on mma.sync, for every card from sm_75 on and every type.
#include "conv/implicit_gemm.cuh"
#include "conv/products.cuh"

namespace mmsparse::cuda {
namespace {

template <class T, Products kProducts, int kColumns, int kStages>
struct MmaCore : GemmTile<T, 2, kColumns, kStages, 32>, SyncCore {
  using Tile = GemmTile<T, 2, kColumns, kStages, 32>;
  using Tile::sums;
  static constexpr int kBlocks = 1;

  const char* stages;

  __device__ explicit MmaCore(const char* stages) : stages(stages) {}

  __device__ __forceinline__ void multiply(int stage_offset) {
    const char* stage = stages + stage_offset;
    const char *rows = stage + threadIdx.x / 32 * 32 * 128, *weight = stage + Tile::kRows * 128;
    if constexpr (kOnTensorCores<T, kProducts>)
      on_tensor_cores(rows, weight, threadIdx.x % 32);
    else
      with_fma(rows, weight, fma_lane());
  }

  __device__ __forceinline__ void finish() {
    if constexpr (!kOnTensorCores<T, kProducts>) {
      MMS_UNROLL
      for (int i = 0; i < kColumns; ++i)
        sums[i % 2][i / 2] = __shfl_sync(kAllLanes, sums[i % 2][i / 2], fma_lane());
    }
  }

  __device__ __forceinline__ void on_tensor_cores(const char* rows, const char* weight, int lane) {
    constexpr bool kExact = kProducts == Products::ThreeTf32;
#pragma unroll(kExact ? 1 : 4)
    for (int segment = 0; segment < 8; segment += 2) {
      uint32_t a[2][4], b[4];
      MMS_UNROLL
      for (int m = 0; m < 2; ++m)
        load_matrices<false>(a[m], rows + swizzled(m * 16 + lane % 16, segment + lane / 16));
      MMS_UNROLL
      for (int n = 0; n < kColumns; n += 16) {
        load_matrices<false>(
            b, weight + swizzled(n + lane / 16 * 8 + lane % 8, segment + lane / 8 % 2));
        MMS_UNROLL
        for (int m = 0; m < 2; ++m) {
          mma<T, kExact>(sums[m] + n / 2, a[m], b[0], b[1]);
          mma<T, kExact>(sums[m] + n / 2 + 4, a[m], b[2], b[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void with_fma(const char* rows, const char* weight, int lane) {
    using Sum = typename Tile::Sum;
    constexpr int kValues = 16 / sizeof(T);
#pragma unroll(kProducts == Products::Fma && kColumns <= 64 ? 2 : 1)
    for (int segment = 0; segment < 8; ++segment) {
      Pack<T, kValues> a[4];
      MMS_UNROLL
      for (int r = 0; r < 4; ++r)
        a[r] = load_pack<kValues>(
            reinterpret_cast<const T*>(rows + swizzled(r * 8 + lane / 4, segment)));
      MMS_UNROLL
      for (int n = 0; n < kColumns / 4; ++n) {
        const int column = n / 2 * 8 + lane % 4 * 2 + n % 2;
        const auto b =
            load_pack<kValues>(reinterpret_cast<const T*>(weight + swizzled(column, segment)));
        MMS_UNROLL
        for (int i = 0; i < 4 * kValues; ++i)
          sums[i % 4 / 2][n / 2 * 4 + i % 2 * 2 + n % 2] += Sum(a[i % 4][i / 4]) * Sum(b[i / 4]);
      }
    }
  }
};

template <class T, Products kProducts>
void launch_typed(const Context& context, const ConvJob& job) {
  const int channels = job.out.channels;
  if constexpr (kProducts == Products::Fma)
    if (channels <= 16) return launch_implicit_gemm<MmaCore<T, kProducts, 16, 2>>(context, job);
  if (channels <= 32 || std::is_same_v<T, double> || (kProducts == Products::Fma && channels == 96))
    return launch_implicit_gemm<MmaCore<T, kProducts, 32, 2>>(context, job);
  if constexpr (sizeof(T) == 2 || kProducts == Products::Fma) {
    using Wide = MmaCore<T, kProducts, 128, 2>;
    const bool fills_card = ceil_div(job.table.rows, Wide::kRows) >= context.multiprocessors;
    if (fills_card && (channels - 1) % 128 >= 64 &&
        sizeof(typename Wide::Shared) <= context.shared_bytes)
      return launch_implicit_gemm<Wide>(context, job);
  }
  if constexpr (!std::is_same_v<T, double>)
    launch_implicit_gemm<MmaCore<T, kProducts, 64, 2>>(context, job);
}

}  // namespace

void implicit_gemm_mma(const Context& context, const ConvJob& job) {
  if (job.dtype == DType::Float32 && !job.tf32)
    return exact_float32_products(context) == Products::Fma
               ? launch_typed<float, Products::Fma>(context, job)
               : launch_typed<float, Products::ThreeTf32>(context, job);
  dispatch_floating(
      job.dtype, [&](auto zero) { launch_typed<decltype(zero), Products::Native>(context, job); });
}

}  // namespace mmsparse::cuda
