// Device-wide scan and sort. They share one file because CUB is slow to compile.
#pragma once

#include "common/context.h"

namespace mmsparse::cuda {

int64_t scan_workspace_bytes(int count);
// out[i] = in[0] + ... + in[i - 1]; `out` may be `in`.
void exclusive_sum(const Context& context, const int* in, int* out, int count, void* workspace);

int64_t sort_workspace_bytes(int count);
// A stable, ascending sort on the low `bits` bits of the keys.
void sort_pairs(const Context& context, const uint32_t* keys, const int* values,
                uint32_t* sorted_keys, int* sorted_values, int count, int bits, void* workspace);

}  // namespace mmsparse::cuda
