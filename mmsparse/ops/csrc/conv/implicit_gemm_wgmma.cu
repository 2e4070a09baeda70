// The implicit GEMM on Hopper's wgmma, for 16-bit types. Each slice is one warpgroup.
#include <cstdlib>

#include "conv/implicit_gemm.cuh"
#include "conv/wgmma.cuh"

namespace mmsparse::cuda {
namespace {

template <class T, int kSlices, int kColumns, int kStages, int kInFlight>
struct WgmmaCore : GemmTile<T, kSlices, kColumns, kStages, 16>, AsyncCore<kInFlight> {
  using Tile = GemmTile<T, kSlices, kColumns, kStages, 16>;
  // As many blocks as shared memory allows, while each thread keeps registers enough.
  static constexpr int kBlocks = std::max<int>(1, std::min<int>((228 << 10) / (sizeof(typename Tile::Shared) + 1024),
                                                                65536 / (Tile::kThreads * (kColumns / 2 + 48))));

  const uint32_t rows, weight;

  __device__ explicit WgmmaCore(const char* stages)
      : rows(matrix_descriptor(stages + threadIdx.x / 128 * kSliceRows * 128)),
        weight(matrix_descriptor(stages + Tile::kRows * 128)) {}

  __device__ __forceinline__ void multiply(uint32_t stage) {
    this->begin_products();
    MMS_UNROLL
    for (int segment = 0; segment < 8; segment += 2)
      wgmma<T, kColumns, false>(this->sums[0], rows + stage / 16 + segment, weight + stage / 16 + segment);
    this->commit_products();
  }
};

template <class T, int kSlices, int kColumns, int kStages, int kInFlight = 0>
void launch(const Context& context, const ConvJob& job) {
  launch_implicit_gemm<WgmmaCore<T, kSlices, kColumns, kStages, kInFlight>>(context, job);
}

template <class T>
void launch_typed(const Context& context, const ConvJob& job) {
  const int channels = job.out.channels;
  if (channels <= 16) return launch<T, 1, 16, 2>(context, job);
  if (channels <= 32) return launch<T, 1, 32, 2>(context, job);
  if (channels <= 64) return launch<T, 2, 64, 2>(context, job);
  if (channels <= 96) return launch<T, 2, 96, 3>(context, job);
  if (channels % 256) return launch<T, 2, 128, 3>(context, job);
  launch<T, 3, 256, 3>(context, job);
}

}  // namespace

void implicit_gemm_wgmma(const Context& context, const ConvJob& job) {
#if __has_include("sweep_gemm.inc")
#include "sweep_gemm.inc"
#endif
  job.dtype == DType::Float16 ? launch_typed<__half>(context, job) : launch_typed<__nv_bfloat16>(context, job);
}

}  // namespace mmsparse::cuda
