// Attention within patches: runs of points along an order. Kernels work on places in that order,
// and read and write each place's own row.
#pragma once

#include "common/context.h"

namespace mmsparse {

// Each range is of places. The points from `own` to `end` see the keys from `first_key` to `end`.
// A cloud's last patch reaches back to be full, so the patch before it lends keys: those from
// `first_lent` on are also seen by the points from `end` to `borrowers_end`.
struct Patch {
  int first_key, own, end, first_lent, borrowers_end;
  int cloud;
  bool spare;  // then `own` to `end` are rows that are not in use
};

struct Patches {
  const int* order;   // (rows,): the row at each place
  int order_step;     // 2 for int64, of which the low half is read
  const int* starts;  // (clouds + 1,)
  int clouds, rows, size;

  // Cloud c's patches are numbered from start(c) / size + c, which leaves each cloud enough numbers
  // and needs no table. Some numbers stand for empty patches. The spare rows are one more cloud.
  MMS_INLINE int count() const { return rows / size + clouds + 1; }

  MMS_INLINE Patch operator[](int number) const {
    int cloud = 0;
    for (int last = clouds; cloud < last;) {
      const int middle = (cloud + last + 1) / 2;
      if (start(middle) / size + middle <= number)
        cloud = middle;
      else
        last = middle - 1;
    }
    const int begin = start(cloud), cloud_end = start(cloud + 1);
    const int64_t own = begin + int64_t(number - begin / size - cloud) * size;
    if (own < begin || own >= cloud_end) return {};
    const int end = own + size < cloud_end ? int(own + size) : cloud_end;
    const bool lends = cloud_end - end < size;
    return {end - size > begin ? end - size : begin,
            int(own),
            end,
            cloud_end - size,
            lends ? cloud_end : end,
            cloud,
            cloud == clouds};
  }

  // These two are apart so that a kernel can ask for an entry long before it needs the row.
  MMS_INLINE int entry(int place) const { return order[place * order_step]; }
  MMS_INLINE int row_of(int entry) const { return in_range(entry, rows) ? entry : 0; }

  // -1 if `place` is not before `end`.
  MMS_INLINE int row(int place, int end) const { return place < end ? row_of(entry(place)) : -1; }

  MMS_INLINE int start(int cloud) const {
    return cloud > clouds ? rows : Rows{rows, starts + cloud}.live();
  }
};

enum Part { kQuery, kKey, kValue };

struct PatchJob {
  DType dtype;
  int heads, width;  // the width is 16 or 32
  double scale;
  Patches patches;
  const void* qkv;  // (rows, 3, heads, width)
  void* out;        // (rows, heads, width)
  // (heads, places) of the accumulator type, or null: the base-2 logarithm of each softmax's sum.
  void* log_sums;

  // The backward pass.
  const void* grad;  // like `out`
  void* grad_qkv;

  void* scratch;  // on the CPU, thread_scratch() values for each thread

  MMS_INLINE int64_t in_qkv(int row, int part, int head) const {
    return ((int64_t(row) * 3 + part) * heads + head) * width;
  }
  MMS_INLINE int64_t in_out(int row, int head) const {
    return (int64_t(row) * heads + head) * width;
  }
  MMS_INLINE int64_t in_sums(int place, int head) const {
    return int64_t(head) * patches.rows + place;
  }
  int64_t thread_scratch() const { return round_up(patches.size, 16) * (4 * width + 32); }
};

constexpr double kLog2E = 1.4426950408889634;

// clang-format off
MMS_SIMD_LAUNCHERS(
    void attend_in_patches(const Context&, const PatchJob& job);
    void attend_in_patches_backward(const Context&, const PatchJob& job);)
// clang-format on
namespace cuda {
int64_t backward_scratch_bytes(const Context& context, const PatchJob& job);
}

void patch_attention(const Tensor& qkv, const Tensor& order, const Tensor& starts,
                     int64_t patch_size, double scale, const Tensor& out, const Tensor& log_sums);
void patch_attention_backward(const Tensor& qkv, const Tensor& order, const Tensor& starts,
                              int64_t patch_size, double scale, const Tensor& out,
                              const Tensor& log_sums, const Tensor& grad, const Tensor& grad_qkv);

template <class Module>
void bind_patches(Module& module) {
  module.def("patch_attention", &patch_attention);
  module.def("patch_attention_backward", &patch_attention_backward);
}

}  // namespace mmsparse
