// The implicit GEMM on Hopper, for a table that has been listed in tiles. A thread reads its rows'
// sources straight from the list, a chunk ahead, so a tile starts sooner and shared memory holds
// nothing but stages. These kernels wait for memory, and more of their copies are then in flight.
#include "conv/implicit_gemm.cuh"
#include "conv/wgmma.cuh"

namespace mmsparse::cuda {
namespace {

// A core of two stages refills each as soon as it has been multiplied, at the cost of a barrier.
template <class T_, int kColumns_, int kStages_, int kBlocks_, int kInFlight_>
struct Listed : GemmTile<T_, kTileRows / kSliceRows, kColumns_, kStages_, 16>,
                AsyncCore<kInFlight_> {
  static constexpr int kBlocks = kBlocks_;
  static constexpr bool kEager = kStages_ == 2;
  // A block that is alone on its multiprocessor reads sources a whole offset ahead. For that, a row
  // must fill a chunk or more.
  static constexpr bool kLongRows = kBlocks == 1;
  static constexpr int kAhead = kEager ? 2 : kStages_ - 1 - kInFlight_;

  struct Shared {
    char stages[kStages_][(kTileRows + kColumns_) * 128];
    float scale[kColumns_], shift[kColumns_];
    int rows[kTileRows];  // by place; -1 past the end
  };
};

template <class Core>
__global__ void __launch_bounds__(Core::kThreads, Core::kBlocks)
    listed_gemm_kernel(const __grid_constant__ ConvJob job, const __grid_constant__ GemmPlan plan) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<typename Core::Shared*>(shared_bytes);
  const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32, segment = lane % 8;
  const uint32_t slice = __shfl_sync(kAllLanes, threadIdx.x / 128, 0);
  const int live = job.rows.live();
  const int row_tile = plan.column_tiles == 1 ? blockIdx.x : blockIdx.x / plan.column_tiles;
  const int first_channel = (blockIdx.x - row_tile * plan.column_tiles) * Core::kColumns;
  // Sorted rows end with heavy tiles, which should start first.
  const int tile = int((live + kTileRows - 1u) / kTileRows) - 1 - row_tile;
  if (tile < 0) return;
  if (plan.affine) fold_affine<Core>(shared, job, first_channel);

  // Each thread copies the same segment of every chunk, for four consecutive places. In the stage
  // they lie four rows apart. It is segment `within` of the tile's `nth` offset.
  struct Position {
    uint32_t nth, within;
  };
  const auto after = [&](Position at) {
    at = {at.nth + plan.chunk_offsets, at.within + plan.chunk_segments};
    return at.within < plan.row_segments ? at : Position{at.nth + 1, at.within - plan.row_segments};
  };
  const char* list = opaque(reinterpret_cast<const char*>(
      job.tiles.sources + int64_t(tile) * job.table.volume * kTileRows + threadIdx.x / 8 * 4));
  const auto listed = [&](uint32_t nth) {
    return reinterpret_cast<const int4*>(row_address(list, nth, kTileRows * 4));
  };
  const int4 none{-1, -1, -1, -1};
  Position at{segment * plan.reciprocal >> 8};
  at.within = segment - at.nth * plan.row_segments;
  // The first sources are read before it is known whether the list is that long.
  constexpr int kAhead = Core::kAhead;
  int4 first_sources[kAhead];
  Position ahead = at;
  MMS_UNROLL
  for (int chunk = 0; chunk < kAhead; ++chunk, ahead = after(ahead))
    first_sources[chunk] = ahead.nth < job.table.volume ? __ldca(listed(ahead.nth)) : none;
  const auto masks = load_pack<Core::kSlices>(job.tiles.masks + tile * Core::kSlices);
  const int place = tile * kTileRows + threadIdx.x / 2;
  const int row = place < live ? job.order[place] : -1;
  __syncwarp();  // or the compiler would put each load off until its use, as it does with __ldg

  uint32_t any_mask = 0, slice_mask = 0;
  MMS_UNROLL
  for (int other = 0; other < Core::kSlices; ++other) {
    any_mask |= masks[other];
    if (other == slice) slice_mask = masks[other];
  }
  const uint32_t tile_mask = __shfl_sync(kAllLanes, any_mask, 0) & ((1u << job.table.volume) - 1);
  const uint32_t active = __popc(tile_mask),
                 lane_offset = lane < active ? nth_set_bit(tile_mask, lane) : 0;
  // Bit n says whether the slice uses the tile's nth offset.
  const uint32_t used = __ballot_sync(kAllLanes, lane < active && slice_mask >> lane_offset & 1);
  const int chunks = (active * plan.row_segments + 7) / 8;

  const uint32_t stages = shared_address(shared.stages), own_column = threadIdx.x / 8;
  const uint32_t rows_to = opaque(stages + swizzled(warp * 16 + lane / 8, segment));
  const uint32_t weight_to = opaque(stages + kTileRows * 128 + swizzled(own_column, segment));
  const uint32_t own_channel = first_channel + Core::channel_of(own_column);
  const int channels_left =
      opaque(own_column < Core::kColumns ? job.weight.outputs - int(own_channel) : 0);
  const char* weight = opaque(
      row_address(static_cast<const char*>(job.weight.data), own_channel, plan.weight_pitch));
  // Returns whether the slice needs the chunk.
  const auto fetch = [&](const int4& four, uint32_t stage) {
    const uint32_t k = __shfl_sync(kAllLanes, lane_offset, at.nth);
    const bool inside = at.nth < active,
               needed = __any_sync(kAllLanes, inside && used >> at.nth & 1);
    if (needed) {
      const char* from = row_address(static_cast<const char*>(job.features.data), at.within, 16);
      const int sources[] = {four.x, four.y, four.z, four.w},
                limit = inside ? job.features.rows : 0;
      MMS_UNROLL
      for (int r = 0; r < 4; ++r)
        copy_segment(((rows_to + stage) ^ r % 2 * 64) + r * 4 * 128,
                     row_address(from, sources[r], plan.row_bytes), in_range(sources[r], limit));
    }
    const char* from = row_address(weight, k * plan.row_segments + at.within, 16);
    MMS_UNROLL
    for (int column = 0; column < Core::kColumns; column += Core::kThreads / 8)
      if (int(Core::channel_of(column)) < channels_left)
        copy_segment(weight_to + stage + column * 128,
                     column ? row_address(from, Core::channel_of(column), plan.weight_pitch) : from,
                     inside);
    at = after(at);
    return uint32_t(needed);
  };

  uint32_t needed = 0;  // bit 0 is for the chunk being multiplied
  MMS_UNROLL
  for (int chunk = 0; chunk < kAhead; ++chunk) {
    if (chunk < chunks) needed |= fetch(first_sources[chunk], chunk * Core::kStageBytes) << chunk;
    commit_copies();
  }
  const auto sources_at = [=](uint32_t nth) { return nth < active ? __ldg(listed(nth)) : none; };
  int4 sources = sources_at(at.nth), next_sources;
  if (Core::kLongRows) next_sources = sources_at(at.nth + 1);
  if (lane % 2 == 0) shared.rows[threadIdx.x / 2] = in_range(row, live) ? row : -1;
  if (job.residual && in_range(row, live)) {
    const int channel = first_channel + lane % 2 * 64;
    if (channel < min(job.out.channels, first_channel + Core::kColumns))
      asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(static_cast<const typename Core::T*>(job.residual) +
                                           int64_t(row) * job.out.channels + channel));
  }
  const uint32_t rows_at = matrix_descriptor(shared.stages[0] + slice * kSliceRows * 128),
                 weight_at = matrix_descriptor(shared.stages[0] + kTileRows * 128);
  Core core;
  Core::pin(core.sums[0]);
  uint32_t stage = 0, free = kAhead % Core::kStages * Core::kStageBytes;
  const auto next = [](uint32_t stage) {
    return stage == (Core::kStages - 1) * Core::kStageBytes ? 0 : stage + Core::kStageBytes;
  };
#pragma unroll 1
  for (int chunk = kAhead; chunk < chunks + kAhead; ++chunk, needed >>= 1) {
    wait_copies<kAhead - 1>();
    Core::publish_copies();
    __syncthreads();
    if (needed & 1) {
      Core::begin_products();
      MMS_UNROLL
      for (int part = 0; part < 8; part += 2)
        wgmma<typename Core::T, Core::kColumns, false>(core.sums[0], rows_at + stage / 16 + part,
                                                       weight_at + stage / 16 + part);
      Core::commit_products();
    }
    if (Core::kEager) Core::template wait_products<0>();
    if (chunk < chunks) {
      if (Core::kEager) __syncthreads();
      const uint32_t nth = at.nth;
      needed |= fetch(sources, free) << kAhead;
      if (!Core::kLongRows) {
        sources = sources_at(at.nth);
      } else if (__any_sync(kAllLanes, at.nth != nth)) {
        if (at.nth != nth) sources = next_sources;
        next_sources = sources_at(at.nth + 1);
      }
    }
    commit_copies();
    if (Core::kInFlight && needed & 1)
      Core::template wait_products<Core::kInFlight>();
    else if (!Core::kEager)
      Core::template wait_products<0>();
    stage = next(stage), free = next(free);
  }
  Core::template wait_products<0>();
  Core::pin(core.sums[0]);
  if (!chunks) __syncthreads();  // for the rows, scales and shifts
  write_tile(core, shared, job, plan, first_channel, [&](int half) {
    return shared.rows[warp * 16 + lane / 4 % 4 * 4 + lane / 16 + half * 2];
  });
}

template <class T, int kColumns, int kStages, int kBlocks, int kInFlight = 0>
void launch(const Context& context, const ConvJob& job) {
  using Core = Listed<T, kColumns, kStages, kBlocks, kInFlight>;
  const GemmPlan plan = plan_gemm<Core>(job);
  launch_with_shared<listed_gemm_kernel<Core>>(
      context, ceil_div(job.table.rows, kTileRows) * plan.column_tiles, Core::kThreads,
      sizeof(typename Core::Shared), job, plan);
}

// Chosen by timing every layer of the benchmark networks. With few rows, a third stage is worth
// more than another block. Tiles of 192 columns gain nothing from the lists.
template <class T>
void launch_typed(const Context& context, const ConvJob& job) {
  const int channels = job.out.channels, rows_each = job.table.rows / context.multiprocessors;
  if (channels <= 16) return launch<T, 16, 2, 5>(context, job);
  if (channels <= 32) return launch<T, 32, 2, 5>(context, job);
  if (channels <= 64)
    return rows_each < 896 ? launch<T, 64, 3, 3>(context, job) : launch<T, 64, 2, 4>(context, job);
  if (channels <= 96)
    return rows_each < 896 ? launch<T, 96, 3, 2>(context, job) : launch<T, 96, 2, 3>(context, job);
  if (channels % 256 == 0 && rows_each >= 200 && job.features.channels >= 64)
    return launch<T, 256, 4, 1, 1>(context, job);
  if (channels % 192 == 0 && rows_each >= 200) return implicit_gemm_wgmma(context, job);
  launch<T, 128, 3, 2>(context, job);
}

}  // namespace

void listed_gemm_wgmma(const Context& context, const ConvJob& job) {
  job.dtype == DType::Float16 ? launch_typed<__half>(context, job)
                              : launch_typed<__nv_bfloat16>(context, job);
}

}  // namespace mmsparse::cuda
