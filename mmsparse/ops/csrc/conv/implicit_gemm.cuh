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
// The output and the residual must be aligned, with a multiple of kOutputMultiple channels; those
// past the weight's get arbitrary values.
constexpr int kOutputMultiple = 8;
void implicit_gemm_mma(const Context& context, const ConvJob& job);
void implicit_gemm_wgmma(const Context& context, const ConvJob& job);
void listed_gemm_wgmma(const Context& context, const ConvJob& job);  // for jobs with `tiles`

constexpr int kGroupOffsets = 27;  // larger kernels are taken this many offsets at a time

template <class T_, int kSlices_, int kColumns_, int kStages_, int kWarpRows_>
struct GemmTile {
  using T = T_;
  using Sum = Accumulator<T>;
  static constexpr int kSlices = kSlices_, kColumns = kColumns_, kStages = kStages_,
                       kWarpRows = kWarpRows_;
  static constexpr int kRows = kSlices * kSliceRows, kWarps = kRows / kWarpRows,
                       kThreads = kWarps * 32;
  static constexpr int kSliceWarps = kWarps / kSlices, kSliceThreads = kSliceWarps * 32;
  static constexpr int kStageBytes = (kRows + kColumns) * 128;
  static constexpr bool kSkips = kSlices > 1;
  // A thread gathers this many consecutive places, whose sources it reads as vectors. In the stage
  // they lie kRowStep rows apart, so that they share a swizzle.
  static constexpr int kRowStep = kSliceThreads / 8, kThreadRows = kSliceRows / kRowStep;
  // In the tensor cores' layout, a thread holds two adjacent columns of every eight. The weight's
  // rows are staged in an order that makes this many of a thread's columns adjacent channels.
  static constexpr int kRun = kColumns == 16 ? 4 : 8;

  struct Shared {
    char stages[kStages * kStageBytes];
    Sum scale[kColumns], shift[kColumns];
    int sources[kGroupOffsets][kRows + 4];  // by place; padded against bank conflicts
    int rows[kRows];                        // by place; -1 past the end
    uint32_t warp_masks[kWarps];
  };

  Sum sums[kWarpRows / 16][kColumns / 2] = {};

  // Brings the sums into the tensor cores' layout.
  __device__ __forceinline__ void finish() {}

  static __device__ __forceinline__ int place_of(uint32_t row) {
    return row - row % kSliceRows + row % kRowStep * kThreadRows + row % kSliceRows / kRowStep;
  }
  // Only moves bits, so it may be applied to the parts of a column number separately.
  static __device__ __forceinline__ constexpr uint32_t channel_of(uint32_t column) {
    const uint32_t within = column % (4 * kRun);
    return column - within + within % 8 / 2 * kRun + within / 8 * 2 + within % 2;
  }
};

// What the host works out for every block.
struct GemmPlan {
  uint32_t column_tiles;
  uint32_t row_bytes, row_segments, weight_pitch;
  uint32_t chunk_offsets, chunk_segments;  // a chunk is this many whole offsets, and segments more
  uint32_t reciprocal;                     // 256 / row_segments, rounded up
  bool affine;
};

template <class Core>
GemmPlan plan_gemm(const ConvJob& job) {
  const uint32_t row_bytes = job.features.channels * sizeof(typename Core::T),
                 segments = row_bytes / 16;
  return {uint32_t(ceil_div(job.out.channels, Core::kColumns)),
          row_bytes,
          segments,
          job.table.volume * row_bytes,
          8 / segments,
          8 % segments,
          uint32_t(ceil_div(256, segments)),
          !job.affine.empty()};
}

// The position of set bit number `n` of `mask`.
__device__ __forceinline__ int nth_set_bit(uint32_t mask, int n) {
  int position = 0;
  MMS_UNROLL
  for (int width = 16; width; width /= 2)
    if (__popc(mask & ((1u << (position + width)) - 1)) <= n) position += width;
  return position;
}

// Stages the sources of this warp's places, a lane for each offset. Returns the offsets in use.
template <class Core>
__device__ __forceinline__ uint32_t stage_sources(typename Core::Shared& shared, const ConvJob& job,
                                                  int own_row, int first_offset) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const bool has_offset = lane < min(kGroupOffsets, job.table.volume - first_offset);
  const char* column =
      reinterpret_cast<const char*>(job.table.cells + first_offset + (has_offset ? lane : 0));
  uint32_t sources[Core::kWarpRows], least = ~0u;
  MMS_UNROLL
  for (int r = 0; r < Core::kWarpRows; ++r) {
    const char* cell =
        row_address(column, __shfl_sync(kAllLanes, own_row, r), job.table.volume * sizeof(int));
    sources[r] = __ldg(reinterpret_cast<const uint32_t*>(cell));
  }
  MMS_UNROLL
  for (int r = 0; r < Core::kWarpRows; r += 4) {
    least = min(min(least, min(sources[r], sources[r + 1])), min(sources[r + 2], sources[r + 3]));
    if (has_offset)
      *reinterpret_cast<uint4*>(&shared.sources[lane][warp * Core::kWarpRows + r]) = {
          sources[r], sources[r + 1], sources[r + 2], sources[r + 3]};
  }
  return __ballot_sync(kAllLanes, has_offset && least < job.features.rows);
}

template <class Core>
__device__ __forceinline__ void sum_offset_group(Core& core, typename Core::Shared& shared,
                                                 const ConvJob& job, const GemmPlan& plan,
                                                 int own_row, int first_offset, int first_channel) {
  const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32, slice = warp / Core::kSliceWarps;
  const uint32_t warp_mask = stage_sources<Core>(shared, job, own_row, first_offset);
  if (lane == 0) shared.warp_masks[warp] = warp_mask;
  __syncthreads();
  uint32_t tile_mask = 0, slice_mask = 0;
  MMS_UNROLL
  for (int other = 0; other < Core::kSlices; ++other) {
    const auto masks = load_pack<Core::kSliceWarps>(shared.warp_masks + other * Core::kSliceWarps);
    uint32_t mask = 0;
    MMS_UNROLL
    for (int i = 0; i < Core::kSliceWarps; ++i) mask |= masks[i];
    tile_mask |= mask;
    if (other == slice) slice_mask = mask;
  }
  const uint32_t active = __popc(tile_mask),
                 lane_offset = lane < active ? nth_set_bit(tile_mask, lane) : 0;

  // Each thread copies the same segment of every chunk: segment `within` of active offset `nth`.
  const uint32_t segment = threadIdx.x % 8, group = threadIdx.x % Core::kSliceThreads / 8;
  uint32_t nth = segment * plan.reciprocal >> 8, within = segment - nth * plan.row_segments;
  const uint32_t stages = shared_address(shared.stages);
  const uint32_t own_places = opaque(slice * kSliceRows + group * Core::kThreadRows);
  const uint32_t rows_to = opaque(stages + swizzled(slice * kSliceRows + group, segment));
  // The weight is copied by a power of two of threads, so that channel_of() splits.
  constexpr int kColumnStep = std::min({Core::kThreads == 384 ? 32 : Core::kThreads / 8,
                                        Core::kColumns, Core::kColumns % 64 ? 32 : 64});
  const uint32_t own_channel = first_channel + Core::channel_of(threadIdx.x / 8);
  const int channels_left =
      opaque(threadIdx.x / 8 < kColumnStep ? job.weight.outputs - int(own_channel) : 0);
  const uint32_t weight_to =
      opaque(stages + Core::kRows * 128 + swizzled(threadIdx.x / 8, segment));
  const char* weight =
      opaque(row_address(static_cast<const char*>(job.weight.data) + first_offset * plan.row_bytes,
                         own_channel, plan.weight_pitch));

  run_pipeline(core, (active * plan.row_segments + 7) / 8, [&](int, int stage) {
    const bool inside = nth < active;
    const uint32_t k = __shfl_sync(kAllLanes, lane_offset, nth);
    const bool needed = !Core::kSkips || __any_sync(kAllLanes, inside && (slice_mask >> k & 1));
    if (needed) {
      const auto sources = load_pack<Core::kThreadRows>(shared.sources[k] + own_places);
      const char* from = static_cast<const char*>(job.features.data) + within * 16;
      const int rows = inside ? job.features.rows : 0;
      MMS_UNROLL
      for (int r = 0; r < Core::kThreadRows; ++r)
        copy_segment(rows_to + stage + r * Core::kRowStep * 128,
                     row_address(from, sources[r], plan.row_bytes), in_range(sources[r], rows));
    }
    const char* from = weight + (k * plan.row_segments + within) * 16;
    MMS_UNROLL
    for (int column = 0; column < Core::kColumns; column += kColumnStep)
      if (int(Core::channel_of(column)) < channels_left)
        copy_segment(weight_to + stage + column * 128,
                     column ? row_address(from, Core::channel_of(column), plan.weight_pitch) : from,
                     inside);
    nth += plan.chunk_offsets, within += plan.chunk_segments;
    if (within >= plan.row_segments) ++nth, within -= plan.row_segments;
    return needed;
  });
}

// A channel's value as it is stored. Converting it would wait for it before the next is asked for.
struct StoredValue {
  double wide = 0;
  float single = 0;
  uint32_t half = 0;

  __device__ __forceinline__ void load(const ChannelVector& vector, int channel) {
    const int size = !vector.data                     ? 0
                     : vector.dtype == DType::Float64 ? 8
                     : vector.dtype == DType::Float32 ? 4
                                                      : 2;
    if (size == 8) wide = static_cast<const double*>(vector.data)[channel];
    if (size == 4) single = static_cast<const float*>(vector.data)[channel];
    if (size == 2) half = static_cast<const uint16_t*>(vector.data)[channel];
  }
  template <class To>
  __device__ __forceinline__ To as(DType dtype) const {
    if (dtype == DType::Float64) return To(wide);
    return dtype == DType::Float32   ? single
           : dtype == DType::Float16 ? __half2float(__ushort_as_half(half))
                                     : __uint_as_float(half << 16);
  }
};

template <class Core>
__device__ __forceinline__ void fold_affine(typename Core::Shared& shared, const ConvJob& job,
                                            int first_channel) {
  using Sum = typename Core::Sum;
  const Affine& affine = job.affine;
  const ChannelVector* const vectors[] = {&affine.bias, &affine.gamma, &affine.beta, &affine.mean,
                                          &affine.variance};
  for (int c = threadIdx.x; c < min(Core::kColumns, job.weight.outputs - first_channel);
       c += Core::kThreads) {
    StoredValue stored[5];
    MMS_UNROLL
    for (int i = 0; i < 5; ++i) stored[i].load(*vectors[i], first_channel + c);
    affine.fold(
        [&](const ChannelVector& vector, Sum otherwise) {
          MMS_UNROLL
          for (int i = 0; i < 5; ++i)
            if (&vector == vectors[i] && vector.data) otherwise = stored[i].as<Sum>(vector.dtype);
          return otherwise;
        },
        shared.scale[c], shared.shift[c]);
  }
}

template <bool kEpilogue, class Core, class RowOf>
__device__ __forceinline__ void write_rows(const Core& core, const typename Core::Shared& shared,
                                           const ConvJob& job, bool affine, int first_channel,
                                           RowOf row_of) {
  using T = typename Core::T;
  using Sum = typename Core::Sum;
  constexpr int kRun = Core::kRun, kRuns = Core::kColumns / (4 * kRun),
                kRunsAtOnce = kRuns % 3 == 0 ? 3 : std::min(kRuns, sizeof(T) == 2 ? 4 : 2);
  const uint32_t own_channel = threadIdx.x % 4 * kRun;
  const int channels_left = job.out.channels - first_channel - own_channel;
  MMS_UNROLL
  for (int eighth = 0; eighth < Core::kWarpRows / 8; ++eighth) {
    const int row = row_of(eighth);
    if (row < 0) continue;
    const int64_t start = int64_t(row) * job.out.channels + (first_channel + own_channel);
    // As words, or the compiler would give each 16-bit value a register.
    constexpr int kWords = sizeof(T) * kRun / 4;
    Pack<uint32_t, kWords> held[kRunsAtOnce];
    MMS_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      // Loaded ahead of the stores, which might alias them.
      if (kEpilogue && run % kRunsAtOnce == 0) {
        MMS_UNROLL
        for (int i = 0; i < kRunsAtOnce; ++i) {
          const T* from = static_cast<const T*>(job.residual) + start + (run + i) * 4 * kRun;
          held[i] = {};
          if (job.residual && (run + i) * 4 * kRun < channels_left)
            held[i] = load_pack<kWords>(reinterpret_cast<const uint32_t*>(from));
        }
      }
      Sum values[kRun];
      MMS_UNROLL
      for (int i = 0; i < kRun; ++i)
        values[i] = core.sums[eighth / 2][(run * kRun / 2 + i / 2) * 4 + eighth % 2 * 2 + i % 2];
      if (kEpilogue && affine) {
        const auto scale = load_pack<kRun>(shared.scale + own_channel + run * 4 * kRun);
        const auto shift = load_pack<kRun>(shared.shift + own_channel + run * 4 * kRun);
        MMS_UNROLL
        for (int i = 0; i < kRun; ++i) values[i] = values[i] * scale[i] + shift[i];
      }
      Pack<T, kRun> added, result;
      if constexpr (kEpilogue) {
        MMS_UNROLL
        for (int i = 0; i < kWords; ++i) asm volatile("" : "+r"(held[run % kRunsAtOnce][i]));
        memcpy(&added, &held[run % kRunsAtOnce], sizeof added);
      }
      MMS_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const Sum value = kEpilogue ? values[i] + Sum(added[i]) : values[i];
        result[i] = T(kEpilogue && job.relu && value < 0 ? Sum(0) : value);
      }
      if (run * 4 * kRun < channels_left)
        store_pack(static_cast<T*>(job.out.data) + start + run * 4 * kRun, result);
    }
  }
}

// row_of(n) is this thread's output row in the nth eight of its warp's, or -1.
template <class Core, class RowOf>
__device__ __forceinline__ void write_tile(const Core& core, const typename Core::Shared& shared,
                                           const ConvJob& job, const GemmPlan& plan,
                                           int first_channel, RowOf row_of) {
  if (plan.affine || job.residual || job.relu)
    write_rows<true>(core, shared, job, plan.affine, first_channel, row_of);
  else
    write_rows<false>(core, shared, job, false, first_channel, row_of);
}

template <class Core>
__global__ void __launch_bounds__(Core::kThreads, Core::kBlocks)
    implicit_gemm_kernel(const __grid_constant__ ConvJob job,
                         const __grid_constant__ GemmPlan plan) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<typename Core::Shared*>(shared_bytes);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, live = job.rows.live();
  const int row_tile = plan.column_tiles == 1 ? blockIdx.x : blockIdx.x / plan.column_tiles;
  const int first_channel = (blockIdx.x - row_tile * plan.column_tiles) * Core::kColumns;
  // Sorted rows end with the heaviest tiles, which should start first.
  const int tile = int((live + Core::kRows - 1u) / Core::kRows) - 1 - row_tile;
  if (tile < 0) return;

  // Places past the end repeat the last row, and are not written.
  const int own_place = warp * Core::kWarpRows + lane % Core::kWarpRows,
            place = tile * Core::kRows + own_place;
  int row = min(place, live - 1);
  if (job.order) row = __ldg(job.order + row);
  if (plan.affine) fold_affine<Core>(shared, job, first_channel);
  if (lane < Core::kWarpRows)
    shared.rows[own_place] = place < live && in_range(row, live) ? row : -1;
  if (!in_range(row, live)) row = 0;

  Core core(shared.stages);
#pragma unroll 1
  for (int first_offset = 0; first_offset < job.table.volume; first_offset += kGroupOffsets) {
    if (first_offset) __syncthreads();
    sum_offset_group(core, shared, job, plan, row, first_offset, first_channel);
  }
  core.finish();
  write_tile(core, shared, job, plan, first_channel, [&](int eighth) {
    return shared.rows[Core::place_of(warp * Core::kWarpRows + eighth * 8 + lane / 4)];
  });
}

template <class Core>
void launch_implicit_gemm(const Context& context, const ConvJob& job) {
  const GemmPlan plan = plan_gemm<Core>(job);
  launch_with_shared<implicit_gemm_kernel<Core>>(
      context, ceil_div(job.table.rows, Core::kRows) * plan.column_tiles, Core::kThreads,
      sizeof(typename Core::Shared), job, plan);
}

}  // namespace mmsparse::cuda
