// The memory that `sort_pairs` needs to sort row numbers by keys.
#pragma once

#include "common/carver.h"
#include "common/primitives.h"

namespace mmsparse::cuda {

struct SortBuffers {
  uint32_t *keys, *sorted_keys;
  int *rows, *sorted_rows;
  void* sort;

  SortBuffers(Carver& carver, int count)
      : keys(carver.take<uint32_t>(count)),
        sorted_keys(carver.take<uint32_t>(count)),
        rows(carver.take<int>(count)),
        sorted_rows(carver.take<int>(count)),
        sort(carver.take(sort_workspace_bytes(count))) {}
};

}  // namespace mmsparse::cuda
