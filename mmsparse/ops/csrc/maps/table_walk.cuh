// Walking the rows of a neighbour table with several gathers in flight. A window holds few bytes,
// so these kernels keep up with memory only if their index arithmetic is slight.
#pragma once

#include "common/cuda.cuh"
#include "maps/maps.h"

namespace mmsparse::cuda {

// Runs `kernel` with a thread for each `width` channels of each row, which it finds as its Spot.
template <class Job>
void launch_rows(const Context& context, void (*kernel)(Job), int rows, int width, const Job& job) {
  if (!rows || !job.channels) return;
  const int pieces = ceil_div(job.channels / width, kBlock);
  const int lanes = ceil_div(job.channels / width, pieces), slots = kBlock / lanes;
  kernel<<<dim3(ceil_div(rows, slots), pieces), dim3(lanes, slots), 0, stream_of(context)>>>(job);
}

template <int V>
struct Spot {
  unsigned row, channel, channels;

  __device__ explicit Spot(int channels)
      : row(blockIdx.x * blockDim.y + threadIdx.y),
        channel((blockIdx.y * blockDim.x + threadIdx.x) * V),
        channels(channels) {}
  __device__ bool within(int rows) const { return row < unsigned(rows) && channel < channels; }
  __device__ uint64_t element() const { return uint64_t(row) * channels + channel; }
};

// Keeps an address in registers, where the compiler would work it out again for every load.
template <class T>
__device__ __forceinline__ const T* pinned(const T* address) {
  asm volatile("" : "+l"(address));
  return address;
}

// A pack that is on its way from memory. Splitting it into values would wait for it.
template <class T, int V>
struct Pending {
  using W = Word<sizeof(T) * V>;
  W words[sizeof(T) * V / sizeof(W)];

  __device__ __forceinline__ Pack<T, V> get() const {
    Pack<T, V> pack;
    memcpy(&pack, words, sizeof pack);
    return pack;
  }
};

// A thread's channels of a matrix that the kernel only reads.
template <class T, int V>
struct Column {
  const char* top;
  unsigned row_bytes;

  __device__ Column(const void* matrix, unsigned channel, unsigned channels)
      : top(pinned(static_cast<const char*>(matrix) + channel * sizeof(T))),
        row_bytes(channels * sizeof(T)) {}
  __device__ Column(const void* matrix, const Spot<V>& spot)
      : Column(matrix, spot.channel, spot.channels) {}

  __device__ __forceinline__ Pending<T, V> operator[](unsigned row) const {
    using W = typename Pending<T, V>::W;
    const W* from = reinterpret_cast<const W*>(top + uint64_t(row) * row_bytes);
    Pending<T, V> pending;
    MMS_UNROLL
    for (int i = 0; i < sizeof pending / sizeof(W); ++i) pending.words[i] = __ldg(from + i);
    return pending;
  }
};

// Calls load(i, source) for up to kAtOnce of the row's sources, then use(i, offset, source) for the
// same ones, by ascending offset. Most cells are empty, so the full ones are marked first: gathers
// then wait neither for the table nor for one another.
template <int kAtOnce, class Load, class Use>
__device__ __forceinline__ void for_each_source(const Table& table, unsigned row, int sources,
                                                Load load, Use use) {
  constexpr int kCellsAtOnce = 8;
#pragma unroll 1
  for (int first = 0; first < table.volume; first += 32) {
    const int* cells = pinned(table.cells + (row * table.volume + first));
    const int width = min(32, table.volume - first);
    unsigned full = 0;
#pragma unroll 1
    for (int at = 0; at < width; at += kCellsAtOnce) {
      const int* run = pinned(cells + at);
      int held[kCellsAtOnce];
      MMS_UNROLL
      for (int j = 0; j < kCellsAtOnce; ++j) held[j] = j < width - at ? __ldg(run + j) : -1;
      unsigned bits = 0;
      MMS_UNROLL
      for (int j = 0; j < kCellsAtOnce; ++j) bits |= in_range(held[j], sources) ? 1u << j : 0;
      full |= bits << at;
    }
    while (full) {
      bool present[kAtOnce];
      unsigned column[kAtOnce], source[kAtOnce];
      MMS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        present[i] = full;
        column[i] = __ffs(full) - 1;
        source[i] = present[i] ? __ldg(cells + column[i]) : 0;
        full &= full - 1;
      }
      MMS_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        if (present[i]) load(i, source[i]);
      MMS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (!present[i]) break;
        use(i, first + column[i], source[i]);
      }
    }
  }
}

}  // namespace mmsparse::cuda
