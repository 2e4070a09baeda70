// Walking one row of a neighbour table with several gathers in flight.
#pragma once

#include "common/cuda.cuh"
#include "maps/maps.h"

namespace mmsparse::cuda {

// Calls load(i, source) for up to kAtOnce of the row's sources, then use(i, offset, source) for the
// same ones, by ascending offset. Most cells are empty, so the full ones are marked first: gathers
// then wait neither for the table nor for one another.
template <int kAtOnce, class Load, class Use>
__device__ __forceinline__ void for_each_source(const Table& table, int64_t row, int sources,
                                                Load load, Use use) {
  constexpr int kCellsAtOnce = 8;
  for (int first = 0; first < table.volume; first += 32) {
    const int* cells = table.cells + row * table.volume + first;
    const int width = min(32, table.volume - first);
    unsigned full = 0;
#pragma unroll 1
    for (int at = 0; at < width; at += kCellsAtOnce) {
      int held[kCellsAtOnce];
      MMS_UNROLL
      for (int j = 0; j < kCellsAtOnce; ++j) held[j] = at + j < width ? __ldg(cells + at + j) : -1;
      unsigned bits = 0;
      MMS_UNROLL
      for (int j = 0; j < kCellsAtOnce; ++j) bits |= in_range(held[j], sources) ? 1u << j : 0;
      full |= bits << at;
    }
    while (full) {
      int column[kAtOnce], source[kAtOnce];
      MMS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        column[i] = __ffs(full) - 1;
        source[i] = full ? __ldg(cells + column[i]) : -1;
        full &= full - 1;
      }
      MMS_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        if (source[i] >= 0) load(i, source[i]);
      MMS_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        if (source[i] >= 0) use(i, first + column[i], source[i]);
    }
  }
}

}  // namespace mmsparse::cuda
