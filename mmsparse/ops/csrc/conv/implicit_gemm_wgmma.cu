// The implicit GEMM on Hopper's wgmma, for 16-bit types. Each slice is one warpgroup.
#include "conv/implicit_gemm.cuh"
#include "conv/wgmma.cuh"

namespace mmsparse::cuda {
namespace {

template <class T, int kSlices, int kColumns, int kStages, int kInFlight>
struct WgmmaCore : GemmTile<T, kSlices, kColumns, kStages, 16>, AsyncCore<kInFlight> {
  using Tile = GemmTile<T, kSlices, kColumns, kStages, 16>;
  // As many blocks as shared memory allows, while each thread keeps registers enough.
  static constexpr int kBlocks =
      std::max<int>(1, std::min<int>((228 << 10) / (sizeof(typename Tile::Shared) + 1024),
                                     65536 / (Tile::kThreads * (kColumns / 2 + 48))));

  const uint32_t rows, weight;

  __device__ explicit WgmmaCore(const char* stages)
      : rows(matrix_descriptor(stages + threadIdx.x / 128 * kSliceRows * 128)),
        weight(matrix_descriptor(stages + Tile::kRows * 128)) {}

  __device__ __forceinline__ void multiply(uint32_t stage) {
    this->begin_products();
    MMS_UNROLL
    for (int segment = 0; segment < 8; segment += 2)
      wgmma<T, kColumns, false>(this->sums[0], rows + stage / 16 + segment,
                                weight + stage / 16 + segment);
    this->commit_products();
  }
};

template <class T, int kSlices, int kColumns, int kStages, int kInFlight = 0>
void launch(const Context& context, const ConvJob& job) {
  launch_implicit_gemm<WgmmaCore<T, kSlices, kColumns, kStages, kInFlight>>(context, job);
}

// Chosen by timing every layer of the benchmark networks. Tall tiles read the weight less often;
// with few rows, short ones spread the work over the card, and more stages hide their latency.
template <class T>
void launch_typed(const Context& context, const ConvJob& job) {
  const int channels = job.out.channels, rows_each = job.table.rows / context.multiprocessors;
  if (channels <= 16)
    return rows_each < 512 ? launch<T, 1, 16, 4>(context, job) : launch<T, 2, 16, 2>(context, job);
  if (channels <= 32)
    return rows_each < 768 ? launch<T, 1, 32, 3>(context, job) : launch<T, 2, 32, 2>(context, job);
  if (channels <= 64)
    return rows_each < 768 ? launch<T, 1, 64, 3>(context, job) : launch<T, 2, 64, 2>(context, job);
  if (channels <= 96) return launch<T, 2, 96, 3>(context, job);
  const bool long_sums = job.table.volume * job.features.channels > 1024;
  if (rows_each * ceil_div(channels, 128) < 400 && long_sums)
    return launch<T, 1, 128, 4>(context, job);
  if (channels % 256 == 0 && rows_each >= 200) return launch<T, 2, 256, 4, 1>(context, job);
  if (channels % 192 == 0 && rows_each >= 200) return launch<T, 3, 192, 4, 1>(context, job);
  launch<T, 2, 128, 3>(context, job);
}

}  // namespace

void implicit_gemm_wgmma(const Context& context, const ConvJob& job) {
  job.dtype == DType::Float16 ? launch_typed<__half>(context, job)
                              : launch_typed<__nv_bfloat16>(context, job);
}

}  // namespace mmsparse::cuda
