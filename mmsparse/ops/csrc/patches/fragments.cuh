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

__device__ __forceinline__ float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Heads of `kWidth` channels of type T.
template <class T_, int kWidth_>
struct Heads {
  using T = T_;
  static constexpr int kWidth = kWidth_, kSlices = kWidth / 16;
};

template <class H>
__device__ __forceinline__ void dots(Sums& sums, const Fragment (&own)[H::kSlices],
                                     const Fragment (&met)[H::kSlices]) {
  MMS_UNROLL
  for (int s = 0; s < H::kSlices; ++s) multiply<typename H::T>(sums, own[s], met[s]);
}

template <class H>
__device__ __forceinline__ void add_weighted(Sums (&sums)[H::kSlices], const Fragment& weights,
                                             const Fragment (&met)[H::kSlices]) {
  MMS_UNROLL
  for (int s = 0; s < H::kSlices; ++s) multiply<typename H::T>(sums[s], weights, met[s]);
}

// One head's vectors in a tensor: where that of row 0 is, and the values from row to row.
template <class T>
struct Vectors {
  T* first;
  int pitch;

  __device__ __forceinline__ T* operator[](int row) const {
    return (T*)row_address((const char*)first, row, pitch * sizeof(T));
  }
};

template <class T>
__device__ __forceinline__ Vectors<T> part_of(const PatchJob& job, const void* qkv, int part,
                                              int head) {
  return {(T*)qkv + job.in_qkv(0, part, head), 3 * job.heads * job.width};
}

template <class T>
__device__ __forceinline__ Vectors<T> head_of(const PatchJob& job, const void* out, int head) {
  return {(T*)out + job.in_out(0, head), job.heads * job.width};
}

// The thread's two points in the group from the place `first`. Those that are not before `end` are
// absent, and are read as copies of the last one.
template <class H>
struct Group {
  using T = typename H::T;
  int places[2], rows[2], end;

  Group() = default;
  __device__ Group(const PatchJob& job, int first, int end) : end(end) {
    MMS_UNROLL
    for (int r = 0; r < 2; ++r) {
      places[r] = first + r * 8 + threadIdx.x % 32 / 4;
      rows[r] = job.patches.row_of(job.patches.entry(min(places[r], end - 1)));
    }
  }

  __device__ __forceinline__ bool has(int r) const { return places[r] < end; }

  __device__ __forceinline__ void load(Fragment (&to)[H::kSlices], Vectors<T> from) const {
    MMS_UNROLL
    for (int i = 0; i < 4 * H::kSlices; ++i)
      to[i / 4][i % 4] =
          __ldg(reinterpret_cast<const uint32_t*>(from[rows[i % 2]] + column_of(i * 2)));
  }
};

// Calls body(column, first value, second value) for each two of the thread's sums in its row r.
template <int kSlices, class Body>
__device__ __forceinline__ void for_each_two(Sums (&sums)[kSlices], int r, Body body) {
  MMS_UNROLL
  for (int i = 2 * r; i < 8 * kSlices; i += 4)
    body(column_of(i), sums[i / 8][i % 8], sums[i / 8][i % 8 + 1]);
}

template <class T, int kSlices>
__device__ __forceinline__ void store_row(T* to, int r, Sums (&sums)[kSlices], float factor) {
  for_each_two(sums, r, [&](int column, float a, float b) {
    *reinterpret_cast<uint32_t*>(to + column) = pack_two<T>(a * factor, b * factor);
  });
}

// 16 points in shared memory, each with two vectors: a key and a value, or a query and the gradient
// of its result.
template <int kWidth>
struct alignas(16) Points {
  static constexpr int kPitch = 4 * kWidth + 16;  // padded against bank conflicts
  char bytes[16 * kPitch];

  // A segment is eight channels.
  __device__ __forceinline__ char* at(int point, int vector, int segment) {
    return bytes + point * kPitch + vector * 2 * kWidth + segment * 16;
  }

  // Starts to copy a segment of the vector `from`, or zeros if not `present`.
  __device__ __forceinline__ void fetch(int point, int vector, int segment, const void* from,
                                        bool present) {
    copy_segment(shared_address(at(point, vector, segment)),
                 static_cast<const char*>(from) + 16 * segment, present);
  }

  // Channels by points, for a product that sums over channels.
  __device__ __forceinline__ void load_by_channel(Fragment (&to)[kWidth / 16], int vector) {
    const int lane = threadIdx.x % 32;
    MMS_UNROLL
    for (int s = 0; s < kWidth / 16; ++s)
      load_matrices<false>(to[s], at(lane % 8 + lane / 16 * 8, vector, 2 * s + lane / 8 % 2));
  }

  // Points by channels, for a product that sums over points.
  __device__ __forceinline__ void load_by_point(Fragment (&to)[kWidth / 16], int vector) {
    const int lane = threadIdx.x % 32;
    MMS_UNROLL
    for (int s = 0; s < kWidth / 16; ++s)
      load_matrices<true>(to[s], at(lane % 16, vector, 2 * s + lane / 16));
  }
};

// Calls body(Heads()) with those of the job.
template <class Body>
void dispatch_heads(const PatchJob& job, Body body) {
  const auto with_type = [&](auto zero) {
    job.width == 16 ? body(Heads<decltype(zero), 16>()) : body(Heads<decltype(zero), 32>());
  };
  job.dtype == DType::Float16 ? with_type(__half()) : with_type(__nv_bfloat16());
}

}  // namespace mmsparse::cuda
