// Overlaps of rotated boxes, non-maximum suppression, and which boxes hold which points.
#pragma once

#include <optional>

#include "boxes/box.h"
#include "common/context.h"

namespace mmsparse {

struct OverlapJob {
  BoxRows first, second;
  Box* boxes;  // scratch: those of `first`, then those of `second`
  Overlap kind;
  bool aligned;
  Reals out;  // (first, second), or (first,) if aligned

  MMS_INLINE void prepare(int64_t i) const {
    boxes[i] = i < first.count ? first.load(i) : second.load(i - first.count);
  }
  MMS_INLINE double overlap(int64_t row, int64_t column) const {
    const Box &a = boxes[row], &b = boxes[first.count + column];
    return a.reach.meets(b.reach) ? overlap_of(a, b, kind) : 0;
  }
};

struct InsideJob {
  Reals points;  // (samples, points_each, 3)
  BoxRows rows;  // (samples, boxes_each, 7)
  Box* boxes;    // scratch
  int64_t samples, points_each;
  int boxes_each;
  bool all;
  int* out;  // a flag for each point and box if `all`, or else each point's first box

  MMS_INLINE const Box* boxes_for(int64_t point) const {
    return boxes + point / points_each * boxes_each;
  }
  MMS_INLINE int first_box(int64_t point) const {
    const Box* own = boxes_for(point);
    const double x = points[3 * point], y = points[3 * point + 1], z = points[3 * point + 2];
    for (int box = 0; box < boxes_each; ++box)
      if (own[box].holds(x, y, z)) return box;
    return -1;
  }
};

constexpr int kMaxNmsBoxes = 1 << 17;  // the CUDA mask of so many takes 2 GiB

struct Candidate {
  Box box;
  int64_t label;
  int index;
  bool live;  // its score passes the threshold
};

// A group is one class of one sample. Groups are suppressed independently.
struct NmsJob {
  BoxRows rows;           // (samples, count, 5 or 7)
  Reals scores;           // (samples, count, classes)
  const int64_t* labels;  // optional, (samples, count)
  int groups, count, classes;
  double iou_threshold, score_threshold;
  bool thresholded;
  uint8_t* keep;  // optional, shaped like the scores
  int64_t* kept;  // optional, (groups, count + 1): the kept boxes in order; last, their number
  Candidate* candidates;  // scratch, (groups, count)

  MMS_INLINE int64_t row_of(int group, int index) const {
    return int64_t(group / classes) * count + index;
  }
  MMS_INLINE int64_t score_at(int group, int index) const {
    return row_of(group, index) * classes + group % classes;
  }
  MMS_INLINE bool passes(double score) const { return !thresholded || score > score_threshold; }
  MMS_INLINE int64_t* kept_of(int group) const { return kept + int64_t(group) * (count + 1); }

  // A total order: falling score with NaN last, then rising index.
  static MMS_INLINE bool precedes(double score, int index, double other_score, int other_index) {
    const bool nan = score != score, other_nan = other_score != other_score;
    if (nan != other_nan) return other_nan;
    return nan || score == other_score ? index < other_index : score > other_score;
  }
  MMS_INLINE Candidate candidate(int group, int index) const {
    const int64_t row = row_of(group, index);
    return {rows.load(row), labels ? labels[row] : 0, index,
            passes(scores[score_at(group, index)])};
  }
  MMS_INLINE bool suppresses(const Candidate& earlier, const Candidate& later) const {
    return earlier.box.reach.meets(later.box.reach) && earlier.label == later.label &&
           overlap_of(earlier.box, later.box, Overlap::Iou) > iou_threshold;
  }

  // The workspace is a bit for each pair on CUDA, and a Ranked for each box on the CPU.
  struct Ranked {
    double score;
    int index;
  };
  MMS_INLINE int words() const { return (count + 31) / 32; }
};

// clang-format off
MMS_LAUNCHERS(
    void box_overlaps(const Context&, const OverlapJob& job);
    void points_in_boxes(const Context&, const InsideJob& job);
    void suppress_boxes(const Context&, const NmsJob& job, void* workspace);)
// clang-format on

// Boxes of seven columns give the 3-D IoU. An `out` of one axis pairs the boxes row by row.
void box_overlaps(const Tensor& first, const Tensor& second, bool over_first, bool clockwise,
                  const Tensor& out);
// An `out` of three axes gets every flag.
void points_in_boxes(const Tensor& points, const Tensor& boxes, const Tensor& out);
void suppress_boxes(const Tensor& boxes, const Tensor& scores, const Tensor& labels,
                    double iou_threshold, std::optional<double> score_threshold, bool clockwise,
                    const Tensor& keep, const Tensor& kept);

template <class Module>
void bind_boxes(Module& module) {
  module.def("box_overlaps", &box_overlaps);
  module.def("points_in_boxes", &points_in_boxes);
  module.def("suppress_boxes", &suppress_boxes);
}

}  // namespace mmsparse
