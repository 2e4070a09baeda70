// Overlaps of rotated boxes, non-maximum suppression, and which boxes hold which points.
#pragma once

#include <optional>

#include "boxes/sketch.h"
#include "common/context.h"

namespace mmsparse {

// A box in double, behind the rectangle in float that spares most pairs from reading it.
struct ScreenedBox {
  Sketch::Reach reach;
  Box box;

  static MMS_INLINE ScreenedBox of(const BoxRows& rows, int64_t row) {
    return {Sketch::of(rows, row).reach, rows.load(row)};
  }
};

struct OverlapJob {
  BoxRows first, second;
  ScreenedBox* boxes;  // scratch: those of `first`, then those of `second`
  Overlap kind;
  bool aligned;
  Reals out;  // (first, second), or (first,) if aligned

  MMS_INLINE void prepare(int64_t i) const {
    boxes[i] =
        ScreenedBox::of(i < first.count ? first : second, i < first.count ? i : i - first.count);
  }
  MMS_INLINE void fill(int64_t pair, int64_t row, int64_t column) const {
    const ScreenedBox &a = boxes[row], &b = boxes[first.count + column];
    if (a.reach.misses(b.reach)) return out.store(pair, 0.0f);
    out.store(pair, overlap_of(a.box, b.box, kind));
  }
};

struct InsideJob {
  Reals points;        // (samples, points_each, 3)
  BoxRows rows;        // (samples, boxes_each, 7)
  ScreenedBox* boxes;  // scratch
  int64_t samples, points_each;
  int boxes_each;
  bool all;
  int* out;  // a flag for each point and box if `all`, or else each point's first box

  MMS_INLINE const ScreenedBox* boxes_for(int64_t point) const {
    return boxes + point / points_each * boxes_each;
  }
  MMS_INLINE Sketch::Reach reach_of(int64_t point) const {
    const float x = points.rounded(3 * point), y = points.rounded(3 * point + 1);
    const float slack = points.wide ? FLT_EPSILON * (fabsf(x) + fabsf(y)) : 0;
    return {x, y, slack, slack};
  }
  MMS_INLINE bool holds(const ScreenedBox& box, int64_t point, const Sketch::Reach& reach) const {
    return !box.reach.misses(reach) &&
           box.box.holds(points[3 * point], points[3 * point + 1], points[3 * point + 2]);
  }
  MMS_INLINE int first_box(int64_t point) const {
    const ScreenedBox* own = boxes_for(point);
    const Sketch::Reach reach = reach_of(point);
    for (int box = 0; box < boxes_each; ++box)
      if (holds(own[box], point, reach)) return box;
    return -1;
  }
};

constexpr int kMaxNmsBoxes = 1 << 17;  // the CUDA mask of so many takes 2 GiB

struct Candidate {
  Sketch sketch;
  int64_t label;
  int index;
  bool live;  // its score passes the threshold
};

MMS_RARE bool exactly_above(const BoxRows rows, int64_t first, int64_t second, double threshold) {
  return overlap_of(rows.load(first), rows.load(second), Overlap::Iou) > threshold;
}

// A group is one class of one sample. Groups are suppressed independently.
struct NmsJob {
  BoxRows rows;           // (samples, count, 5 or 7)
  Reals scores;           // (samples, count, classes)
  const int64_t* labels;  // optional, (samples, count)
  int groups, count, classes;
  double iou_threshold, score_threshold;
  float rounded_iou_threshold;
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
  template <class T>
  static MMS_INLINE bool precedes(T score, int index, T other_score, int other_index) {
    const bool nan = score != score, other_nan = other_score != other_score;
    if (nan != other_nan) return other_nan;
    return nan || score == other_score ? index < other_index : score > other_score;
  }
  MMS_INLINE Candidate candidate(int group, int index) const {
    const int64_t row = row_of(group, index);
    return {Sketch::of(rows, row), labels ? labels[row] : 0, index,
            passes(scores[score_at(group, index)])};
  }
  MMS_INLINE bool suppresses(int group, const Candidate& earlier, const Candidate& later) const {
    if (earlier.sketch.reach.misses(later.sketch.reach) || earlier.label != later.label)
      return false;
    const Verdict verdict = earlier.sketch.overlaps(later.sketch, rounded_iou_threshold);
    if (verdict != Verdict::Unsure) return verdict == Verdict::Yes;
    return exactly_above(rows, row_of(group, earlier.index), row_of(group, later.index),
                         iou_threshold);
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
