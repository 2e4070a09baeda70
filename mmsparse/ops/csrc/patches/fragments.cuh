// The pieces that the tensor-core kernels of patch attention are made of.
//
// A warp owns groups of 16 points. In each, a thread has rows `lane / 4` and eight after it, and in
// every eight columns the two from `lane % 4 * 2`.
#pragma once

#include "conv/ptx.cuh"
#include "patches/tiles.cuh"

namespace mmsparse::cuda {

// 16 x 16 values of 16 bits.
using Fragment = uint32_t[4];
// 16 x 16 sums. Entry i is in the thread's row i / 2 % 2, and in its column column_of(i).
using Sums = float[8];

__device__ __forceinline__ int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

template <class T>
__device__ __forceinline__ uint32_t pack_two(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 two = __floats2half2_rn(low, high);
    memcpy(&word, &two, sizeof word);
  } else {
    const __nv_bfloat162 two = __floats2bfloat162_rn(low, high);
    memcpy(&word, &two, sizeof word);
  }
  return word;
}

template <class T>
__device__ __forceinline__ void narrow(Fragment& to, const Sums& from) {
  MMS_UNROLL
  for (int i = 0; i < 4; ++i) to[i] = pack_two<T>(from[2 * i], from[2 * i + 1]);
}

template <class T>
__device__ __forceinline__ void multiply(Sums& sums, const Fragment& a, const Fragment& b) {
  mma<T, false>(sums, a, b[0], b[1]);
  mma<T, false>(sums + 4, a, b[2], b[3]);
}

// Over the four threads that share a row.
template <class Combine>
__device__ __forceinline__ float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kAllLanes, value, 1));
  return combine(value, __shfl_xor_sync(kAllLanes, value, 2));
}

__device__ __forceinline__ float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The same to 1e-4, without the special-function unit, which is the limit for narrow heads. NaN
// gives the largest float. Unless kAnySize, x is at most 127.
template <bool kAnySize>
__device__ __forceinline__ float power_of_two_by_series(float x) {
#if MMS_AMPERE
  constexpr float kRounder = 12582912.f;  // leaves the nearest whole number in the low bits
  asm("max.NaN.f32 %0, %0, 0fC2FA0000;" : "+f"(x));                          // -125
  if constexpr (kAnySize) asm("min.NaN.f32 %0, %0, 0f42FE0000;" : "+f"(x));  // 127
  const float rounded = x + kRounder, rest = x - (rounded - kRounder);
  const float series = ((0.05500893f * rest + 0.24221096f) * rest + 0.69328293f) * rest + 1.f;
  return __uint_as_float(__float_as_uint(series) + (__float_as_uint(rounded) << 23));
#else
  return power_of_two(x);
#endif
}

// The sizes of a kernel.
template <class T_, int kWidth_, int kWarps_, int kGroups_, int kBlocks_, int kSeries_, int kStep_>
struct Plan {
  using T = T_;
  static constexpr int kWidth = kWidth_, kSlices = kWidth / 16;
  static constexpr int kThreads = 32 * kWarps_, kBlocks = kBlocks_;  // blocks on a multiprocessor
  static constexpr int kGroups = kGroups_;                           // of 16 points, for each warp
  static constexpr int kSeries = kSeries_;  // of every eight powers, those taken by the series
  static constexpr int kStep = kStep_;      // groups of 16 that are met in one round of the loop
  static constexpr int kChunk = kThreads * 16 / kWidth;
  using Tile = PatchTile<kWarps_ * kGroups * 16>;

  template <bool kAnySize>
  static __device__ __forceinline__ float power(int i, float x) {
    return (i + 1) * kSeries / 8 > i * kSeries / 8 ? power_of_two_by_series<kAnySize>(x)
                                                   : power_of_two(x);
  }
};

// The thread's two points in one of its warp's groups.
template <class P>
struct Group {
  using T = typename P::T;
  int places[2], rows[2];

  Group() = default;
  __device__ Group(const PatchJob& job, const typename P::Tile& tile, int group) {
    MMS_UNROLL
    for (int r = 0; r < 2; ++r) {
      places[r] =
          tile.first + (threadIdx.x / 32 * P::kGroups + group) * 16 + r * 8 + threadIdx.x % 32 / 4;
      rows[r] = job.patches.row(places[r], tile.end);
    }
  }

  // `first` is where the head would be in row 0, and `pitch` is in values.
  __device__ __forceinline__ void load(Fragment (&to)[P::kSlices], const T* first,
                                       int pitch) const {
    MMS_UNROLL
    for (int i = 0; i < 4 * P::kSlices; ++i) {
      const T* from = first + int64_t(rows[i % 2]) * pitch + column_of(i * 2);
      to[i / 4][i % 4] = rows[i % 2] < 0 ? 0 : __ldg(reinterpret_cast<const uint32_t*>(from));
    }
  }

  __device__ __forceinline__ void store(T* first, int pitch, const Sums (&from)[P::kSlices],
                                        float upper_factor, float lower_factor) const {
    MMS_UNROLL
    for (int i = 0; i < 4 * P::kSlices; ++i) {
      const float *two = from[i / 4] + i % 4 * 2, factor = i % 2 ? lower_factor : upper_factor;
      T* to = first + int64_t(rows[i % 2]) * pitch + column_of(i * 2);
      if (rows[i % 2] >= 0)
        *reinterpret_cast<uint32_t*>(to) = pack_two<T>(two[0] * factor, two[1] * factor);
    }
  }
};

// Points in shared memory, each with two vectors: a key and a value, or a query and the gradient of
// its result. Absent points are zeros.
template <class P>
struct alignas(16) Chunk {
  static constexpr int kVectorBytes = 2 * P::kWidth;
  static constexpr int kPitch = 2 * kVectorBytes + 16;  // padded against bank conflicts
  char bytes[P::kChunk * kPitch];

  // Channels by points, for a product that sums over channels.
  __device__ __forceinline__ void load_by_channel(Fragment (&to)[P::kSlices], int point,
                                                  int vector) const {
    const int lane = threadIdx.x % 32;
    const char* from = bytes + (lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 16;
    MMS_UNROLL
    for (int s = 0; s < P::kSlices; ++s)
      load_matrices<false>(to[s], from + point * kPitch + vector * kVectorBytes + s * 32);
  }

  // Points by channels, for a product that sums over points.
  __device__ __forceinline__ void load_by_point(Fragment (&to)[P::kSlices], int point,
                                                int vector) const {
    const int lane = threadIdx.x % 32;
    const char* from = bytes + lane % 16 * kPitch + lane / 16 * 16;
    MMS_UNROLL
    for (int s = 0; s < P::kSlices; ++s)
      load_matrices<true>(to[s], from + point * kPitch + vector * kVectorBytes + s * 32);
  }
};

// Where one head's vectors lie: that of row 0, and the values from row to row.
template <class T>
struct Source {
  const T* first;
  int pitch;
};

// Calls body(stage, first place) for each chunk of the places from `begin` to `end`, while the next
// is on its way. `fetch_more(stage, first place)` may start further copies.
template <class P, class FetchMore, class Body>
__device__ __forceinline__ void sweep(const PatchJob& job, Chunk<P> (&chunks)[2],
                                      Source<typename P::T> a, Source<typename P::T> b, int begin,
                                      int end, FetchMore fetch_more, Body body) {
  constexpr int kSegments = P::kWidth / 8, kAtOnce = P::kThreads / kSegments;
  constexpr int kRounds = P::kChunk / kAtOnce;
  const int point = threadIdx.x / kSegments, segment = threadIdx.x % kSegments;
  int rows[kRounds];
  const auto look_up = [&](int first) {
    MMS_UNROLL
    for (int i = 0; i < kRounds; ++i) rows[i] = job.patches.row(first + i * kAtOnce + point, end);
  };
  const auto fetch = [&](int stage, int first) {
    MMS_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const uint32_t to = shared_address(chunks[stage].bytes) +
                          (i * kAtOnce + point) * Chunk<P>::kPitch + segment * 16;
      const auto from = [&](Source<typename P::T> source) {
        return row_address(reinterpret_cast<const char*>(source.first) + segment * 16,
                           max(rows[i], 0), source.pitch * 2);
      };
      copy_segment(to, from(a), rows[i] >= 0);
      copy_segment(to + Chunk<P>::kVectorBytes, from(b), rows[i] >= 0);
    }
    fetch_more(stage, first);
    commit_copies();
    look_up(first + P::kChunk);
  };
  look_up(begin);
  fetch(0, begin);
  for (int first = begin, stage = 0; first < end; first += P::kChunk, stage ^= 1) {
    wait_copies<0>();
    __syncthreads();
    if (first + P::kChunk < end) fetch(stage ^ 1, first + P::kChunk);
    body(stage, first);
  }
}

}  // namespace mmsparse::cuda
