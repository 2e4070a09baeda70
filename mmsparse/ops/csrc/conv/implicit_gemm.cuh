// Convolution as an output-stationary implicit GEMM. A block owns a tile of output rows and sums
// over the offsets that those rows use, times the input channels, in chunks of 128 bytes. Narrow
// layers thus pack several offsets into a chunk. A tile is made of 64-row slices, and a slice
// skips the chunks that it has no neighbours in.
//
// A Core holds the sums and multiplies one stage: the gathered rows, then the weight's rows.
#pragma once

#include "conv/conv.h"
#include "conv/pipeline.cuh"

namespace mmsparse::cuda {

// Features and weight must be of the job's type, with rows of whole, aligned 16-byte segments.
void implicit_gemm_mma(const Context& context, const ConvJob& job);
void implicit_gemm_wgmma(const Context& context, const ConvJob& job);

constexpr int kSliceRows = 64;
constexpr int kGroupOffsets = 27;  // larger kernels are taken this many offsets at a time

template <class T_, int kSlices_, int kColumns_, int kStages_, int kWarpRows_>
struct GemmTile {
  using T = T_;
  using Sum = Accumulator<T>;
  static constexpr int kSlices = kSlices_, kColumns = kColumns_, kStages = kStages_, kWarpRows = kWarpRows_;
  static constexpr int kRows = kSlices * kSliceRows, kWarps = kRows / kWarpRows, kThreads = kWarps * 32;
  static constexpr int kStageBytes = (kRows + kColumns) * 128;
  // In the tensor cores' layout, a thread holds two adjacent columns of every eight. The weight's
  // rows are staged in an order that makes this many of a thread's columns adjacent channels.
  static constexpr int kRun = kColumns == 16 ? 4 : 8;

  struct Shared {
    char stages[kStages * kStageBytes];
    Sum scale[kColumns], shift[kColumns];
    int sources[kRows][kGroupOffsets];
    int rows[kRows];
    uint32_t warp_masks[kWarps];
  };

  Sum sums[kWarpRows / 16][kColumns / 2] = {};

  static __device__ __forceinline__ int channel_of(int column) {
    const int within = column % (4 * kRun);
    return column - within + within % 8 / 2 * kRun + within / 8 * 2 + within % 2;
  }
};

// The position of set bit number `n` of `mask`.
__device__ __forceinline__ int nth_set_bit(uint32_t mask, int n) {
  int position = 0;
  MMS_UNROLL
  for (int width = 16; width; width /= 2)
    if (__popc(mask & ((1u << (position + width)) - 1)) <= n) position += width;
  return position;
}

template <class Core>
__device__ __forceinline__ void sum_offset_group(Core& core, typename Core::Shared& shared, const ConvJob& job,
                                                 int own_row, int first_offset, int first_channel) {
  constexpr int kSliceWarps = kSliceRows / Core::kWarpRows, kSliceThreads = kSliceWarps * 32;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, volume = job.table.volume;

  int sources[Core::kWarpRows];
  MMS_UNROLL
  for (int r = 0; r < Core::kWarpRows; ++r) {
    const int row = __shfl_sync(kAllLanes, own_row, r);
    const bool inside = row >= 0 && lane < kGroupOffsets && first_offset + lane < volume;
    sources[r] = inside ? __ldg(job.table.cells + (row * volume + first_offset + lane)) : -1;
  }
  bool used = false;
  MMS_UNROLL
  for (int r = 0; r < Core::kWarpRows; ++r) {
    const bool present = in_range(sources[r], job.features.rows);
    if (lane < kGroupOffsets) shared.sources[warp * Core::kWarpRows + r][lane] = present ? sources[r] : -1;
    used |= present;
  }
  const uint32_t warp_mask = __ballot_sync(kAllLanes, used);
  if (lane == 0) shared.warp_masks[warp] = warp_mask;
  __syncthreads();
  const uint32_t lane_mask = lane < Core::kWarps ? shared.warp_masks[lane] : 0;
  uint32_t slice_mask = lane_mask;
  MMS_UNROLL
  for (int width = 1; width < kSliceWarps; width *= 2) slice_mask |= __shfl_xor_sync(kAllLanes, slice_mask, width);
  uint32_t tile_mask = 0;
  MMS_UNROLL
  for (int slice = 0; slice < Core::kSlices; ++slice)
    tile_mask |= __shfl_sync(kAllLanes, slice_mask, slice * kSliceWarps);
  slice_mask = __shfl_sync(kAllLanes, slice_mask, warp);

  const int active = __popc(tile_mask), lane_offset = nth_set_bit(tile_mask, lane);
  const uint32_t row_bytes = job.features.channels * sizeof(typename Core::T), row_segments = row_bytes / 16;
  // Each thread copies the same segment of every chunk: segment `within` of active offset `nth`.
  const int segment = threadIdx.x % 8, nth_step = 8 / row_segments, within_step = 8 % row_segments;
  int nth = segment / row_segments, within = segment % row_segments;
  const int first_row = threadIdx.x / kSliceThreads * kSliceRows + threadIdx.x % kSliceThreads / 8;
  const uint32_t weight_pitch = volume * row_bytes;
  const char* weight = static_cast<const char*>(job.weight.data) + int64_t(first_channel) * weight_pitch +
                       first_offset * row_bytes;
  const int channels = job.out.channels - first_channel;

  run_pipeline(core, shared.stages, (active * row_segments + 7) / 8, [&](int, char* stage) {
    const bool inside = nth < active;
    const int k = __shfl_sync(kAllLanes, lane_offset, inside ? nth : 0);
    const bool needed = Core::kSlices == 1 || __any_sync(kAllLanes, inside && (slice_mask >> k & 1));
    if (needed) {
      const char* from = static_cast<const char*>(job.features.data) + within * 16;
      char* to = stage + swizzled(first_row, segment);
      MMS_UNROLL
      for (int r = 0; r < kSliceRows; r += kSliceThreads / 8) {
        const int source = shared.sources[first_row + r][k];
        copy_segment(to + r * 128, from + uint64_t(uint32_t(max(source, 0))) * row_bytes, inside && source >= 0);
      }
    }
    const char* from = weight + (k * row_bytes + within * 16);
    char* to = stage + Core::kRows * 128 + swizzled(threadIdx.x / 8, segment);
    MMS_UNROLL
    for (int c = 0; c < Core::kColumns; c += Core::kThreads / 8) {
      const int column = c + threadIdx.x / 8, channel = Core::channel_of(column);
      // Columns past the last channel may hold anything: their sums are dropped.
      if ((c + Core::kThreads / 8 <= Core::kColumns || column < Core::kColumns) && channel < channels)
        copy_segment(to + c * 128, from + uint32_t(channel) * weight_pitch, inside);
    }
    nth += nth_step, within += within_step;
    if (within >= row_segments) ++nth, within -= row_segments;
    return needed;
  });
}

template <class Core>
__device__ __forceinline__ void write_tile(const Core& core, const typename Core::Shared& shared, const ConvJob& job,
                                           int first_channel, bool packed) {
  using T = typename Core::T;
  using Sum = typename Core::Sum;
  constexpr int kRun = Core::kRun;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, channels = job.out.channels - first_channel;
  const bool affine = !job.affine.empty();
  MMS_UNROLL
  for (int eighth = 0; eighth < Core::kWarpRows / 8; ++eighth) {
    const int row = shared.rows[warp * Core::kWarpRows + eighth * 8 + lane / 4];
    if (row < 0) continue;
    const int64_t start = int64_t(row) * job.out.channels + first_channel;
    T* out = static_cast<T*>(job.out.data) + start;
    const T* residual = static_cast<const T*>(job.residual) + start;
    Pack<T, kRun> added[Core::kColumns / (4 * kRun)] = {};
    if (job.residual && packed) {  // ahead of the stores, which might alias them
      MMS_UNROLL
      for (int run = 0; run < Core::kColumns / (4 * kRun); ++run)
        if ((run * 4 + lane % 4) * kRun < channels) added[run] = load_pack<kRun>(residual + (run * 4 + lane % 4) * kRun);
    }
    MMS_UNROLL
    for (int run = 0; run < Core::kColumns / (4 * kRun); ++run) {
      const int channel = (run * 4 + lane % 4) * kRun;
      if (channel >= channels) continue;
      Sum values[kRun];
      MMS_UNROLL
      for (int i = 0; i < kRun; ++i) values[i] = core.sums[eighth / 2][(run * kRun / 2 + i / 2) * 4 + eighth % 2 * 2 + i % 2];
      if (affine) {
        const auto scale = load_pack<kRun>(shared.scale + channel), shift = load_pack<kRun>(shared.shift + channel);
        MMS_UNROLL
        for (int i = 0; i < kRun; ++i) values[i] = values[i] * scale[i] + shift[i];
      }
      if (job.residual) {
        MMS_UNROLL
        for (int i = 0; i < kRun; ++i)
          values[i] += packed ? Sum(added[run][i]) : channel + i < channels ? Sum(residual[channel + i]) : Sum(0);
      }
      Pack<T, kRun> result;
      MMS_UNROLL
      for (int i = 0; i < kRun; ++i) result[i] = T(job.relu && values[i] < 0 ? Sum(0) : values[i]);
      if (packed) {
        store_pack(out + channel, result);
      } else {
        MMS_UNROLL
        for (int i = 0; i < kRun; ++i)
          if (channel + i < channels) out[channel + i] = result[i];
      }
    }
  }
}

template <class Core>
__global__ void __launch_bounds__(Core::kThreads, Core::kBlocks)
    implicit_gemm_kernel(const __grid_constant__ ConvJob job, int column_tiles, bool packed) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<typename Core::Shared*>(shared_bytes);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, live = job.rows.live();
  // Sorted rows end with the heaviest tiles, which should start first.
  const int tile = (live + Core::kRows - 1) / Core::kRows - 1 - int(blockIdx.x / column_tiles);
  if (tile < 0) return;
  const int first_channel = blockIdx.x % column_tiles * Core::kColumns;

  const int place = tile * Core::kRows + warp * Core::kWarpRows + lane;
  int row = -1;
  if (lane < Core::kWarpRows) {
    if (place < live) row = job.order ? __ldg(job.order + place) : place;
    if (!in_range(row, live)) row = -1;
    shared.rows[warp * Core::kWarpRows + lane] = row;
  }
  if (!job.affine.empty())
    for (int c = threadIdx.x; c < min(Core::kColumns, job.out.channels - first_channel); c += Core::kThreads)
      job.affine.fold([&](auto& vector, auto otherwise) { return read_channel(vector, first_channel + c, otherwise); },
                      shared.scale[c], shared.shift[c]);

  Core core;
#pragma unroll 1
  for (int first_offset = 0; first_offset < job.table.volume; first_offset += kGroupOffsets) {
    if (first_offset) __syncthreads();
    sum_offset_group(core, shared, job, row, first_offset, first_channel);
  }
  write_tile(core, shared, job, first_channel, packed);
}

template <class Core>
void launch_implicit_gemm(const Context& context, const ConvJob& job) {
  const int column_tiles = int(ceil_div(job.out.channels, Core::kColumns));
  const bool packed = job.out.channels % 8 == 0 && (uintptr_t(job.out.data) | uintptr_t(job.residual)) % 16 == 0;
  launch_with_shared<implicit_gemm_kernel<Core>>(context, ceil_div(job.table.rows, Core::kRows) * column_tiles,
                                                 Core::kThreads, sizeof(typename Core::Shared), job,
                                                 column_tiles, packed);
}

}  // namespace mmsparse::cuda
