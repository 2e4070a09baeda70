// The pair list of stratified window attention. Each of the N points has two entries: number i for
// its small window, and N + i for its large one.
#pragma once

#include <cmath>

#include "common/context.h"
#include "segment/segment.h"

namespace mmsparse {

struct WindowPoints {
  const void* xyz;  // (count, 3)
  bool wide;
  int count;

  MMS_INLINE double at(int row, int axis) const {
    const int64_t cell = 3 * int64_t(row) + axis;
    return wide ? static_cast<const double*>(xyz)[cell] : static_cast<const float*>(xyz)[cell];
  }
};

struct WindowCellJob {
  WindowPoints points;
  int clouds, samples;
  const int *ends, *sampled;  // (clouds,), (samples,)
  double side, shift;
  int* cells;       // (2 N, 4): twice the cloud, plus 1 for a large window, then x, y and z
  uint8_t* listed;  // (2 N,) of zeros: set for the entries that are keys
  int64_t* fault;   // set if an input is wrong

  MMS_INLINE int items() const {
    const int most = clouds > samples ? clouds : samples;
    return most > points.count ? most : points.count;
  }

  MMS_INLINE void visit(int i) const {
    const int count = points.count;
    bool wrong =
        i < clouds && (ends[i] < (i ? ends[i - 1] : 0) || (i == clouds - 1 && ends[i] != count));
    if (i < samples) {
      const int row = sampled[i];
      if (in_range(row, count))
        listed[count + row] = 1;
      else
        wrong = true;
    }
    if (i < count) wrong |= !place(i) || !clouds;
    if (wrong) *fault = 1;
  }

  MMS_INLINE bool place(int row) const {
    int cloud = 0;
    for (int high = clouds; cloud < high;) {
      const int middle = cloud + (high - cloud) / 2;
      if (ends[middle] <= row)
        cloud = middle + 1;
      else
        high = middle;
    }
    listed[row] = 1;
    bool fits = true;
    for (int large = 0; large < 2; ++large) {
      int* cell = cells + 4 * (int64_t(large) * points.count + row);
      cell[0] = 2 * cloud + large;
      for (int axis = 0; axis < 3; ++axis) {
        const double window = std::floor(points.at(row, axis) / (side * (1 + large)) + shift);
        fits &= fits_int(window);
        cell[1 + axis] = fits ? int(window) : 0;
      }
    }
    return fits;
  }
};

struct StratifiedJob {
  int count;           // N
  const int* windows;  // (2 N,): each entry's window
  Grouping members;    // the listed entries of each window
  int64_t* counts;     // (N,): each query's pairs, when counting

  // When listing.
  const int* offsets;  // (N + 1,)
  WindowPoints points;
  int pairs, length;
  double origin, inverse_step;  // in hundred-thousandths
  int *queries, *keys, *bins;

  // A query's candidates are the members of its small window, then those of its large one.
  struct Candidates {
    int window, small_start, small, large_start, total;
  };

  MMS_INLINE Candidates candidates(int query) const {
    int start[2] = {}, size[2] = {};
    MMS_UNROLL
    for (int large = 0; large < 2; ++large) {
      const int window = windows[large * count + query];
      if (!in_range(window, members.count)) continue;
      const int end = members.start_of(window + 1);
      start[large] = members.start_of(window);
      size[large] = end > start[large] ? end - start[large] : 0;
    }
    return {windows[query], start[0], size[0], start[1], size[0] + size[1]};
  }

  // Such a window alone makes more pairs than a list may hold, so they need no careful count.
  static MMS_INLINE bool hopeless(const Candidates& all) { return all.total > 1 << 16; }

  // The key that candidate `i` is, or -1.
  MMS_INLINE int key(const Candidates& all, int i) const {
    const bool small = i < all.small;
    const int row = small ? members.member_at(all.small_start + i)
                          : members.member_at(all.large_start + (i - all.small)) - count;
    return in_range(row, count) && (small || windows[row] != all.window) ? row : -1;
  }

  MMS_INLINE void write(int64_t pair, int query, int key) const {
    if (pair < 0 || pair >= pairs) return;
    queries[pair] = query;
    keys[pair] = key;
    MMS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const double apart = std::rint((points.at(query, axis) - points.at(key, axis)) * 1e5);
      const double bin = (apart + origin) * inverse_step;
      bins[3 * pair + axis] = bin > 0 ? bin < length ? int(bin) : length - 1 : 0;
    }
  }
};

// clang-format off
MMS_SIMD_LAUNCHERS(
    void stratified_cells(const Context&, const WindowCellJob& job);
    void stratified_pairs(const Context&, const StratifiedJob& job, bool list);)
// clang-format on

void stratified_cells(const Tensor& xyz, const Tensor& ends, const Tensor& sampled, double side,
                      bool shifted, const Tensor& cells, const Tensor& listed, const Tensor& fault);
// `order` (2 N,) and `starts` (2 N + 2,) group the listed entries by window.
void count_stratified_pairs(const Tensor& windows, const Tensor& order, const Tensor& starts,
                            const Tensor& counts);
void list_stratified_pairs(const Tensor& windows, const Tensor& order, const Tensor& starts,
                           const Tensor& offsets, const Tensor& xyz, double side, double step,
                           int length, const Tensor& queries, const Tensor& keys,
                           const Tensor& bins);

template <class Module>
void bind_stratified(Module& module) {
  module.def("stratified_cells", &stratified_cells);
  module.def("count_stratified_pairs", &count_stratified_pairs);
  module.def("list_stratified_pairs", &list_stratified_pairs);
}

}  // namespace mmsparse
