// Sorts sites by their first column, then by the next, and so on.
#pragma once

#include <vector>

#include "common/context.h"

namespace mmsparse {

// A stable sort by neighbouring columns, which are the digits of one 32-bit key.
struct SortPass {
  int first, end, bits;
};

struct SiteOrderJob {
  static constexpr int kMaxColumns = 16;
  const int* coords;  // (rows, columns)
  Rows rows;
  int columns;
  uint32_t extents[kMaxColumns];
  SortPass passes[kMaxColumns];  // from the last columns to the first
  int pass_count;
  int* out;

  // Spare rows are last to begin with, so the largest key keeps them there.
  MMS_INLINE uint32_t key_of(int row, const SortPass& pass) const {
    if (row >= rows.live()) return ~0u;
    uint32_t key = 0;
    for (int column = pass.first; column < pass.end; ++column)
      key = key * extents[column] + uint32_t(coords[int64_t(row) * columns + column]);
    return key;
  }
  MMS_INLINE void copy_row(int64_t to, int64_t from) const {
    for (int column = 0; column < columns; ++column)
      out[to * columns + column] = coords[from * columns + column];
  }
};

// clang-format off
MMS_LAUNCHERS(
    int64_t site_order_workspace_bytes(int rows);
    void sort_sites(const Context&, const SiteOrderJob& job, void* workspace);)
// clang-format on

// Each column lies from 0 to below its bound. With other values the order means nothing.
void sort_sites(const Tensor& coords, const Tensor& count, const std::vector<int64_t>& bounds,
                const Tensor& out);

template <class Module>
void bind_site_order(Module& module) {
  module.def("sort_sites", &sort_sites);
}

}  // namespace mmsparse
