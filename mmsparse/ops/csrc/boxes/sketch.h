// A box in float, with a bound on its rounding errors. It answers the questions that rounding
// cannot sway, which is nearly all, and leaves the rest to the box in double. So results are those
// of double throughout, on cards that run double at 1/64 of float's rate too.
#pragma once

#include <cfloat>

#include "boxes/box.h"

namespace mmsparse {

enum class Verdict { No, Yes, Unsure };

struct alignas(16) Sketch {
  // An upright rectangle that surely covers the footprint. It rules out most pairs at little cost.
  struct alignas(16) Reach {
    float x, y, half_x, half_y;

    MMS_INLINE bool misses(const Reach& other) const {
      return (fabsf(other.x - x) > half_x + other.half_x) |
             (fabsf(other.y - y) > half_y + other.half_y);
    }
  };

  Reach reach;
  Footprint<float> footprint;
  float slack;  // how far rounding can move the outline; infinite if float cannot hold the box

  static MMS_INLINE Sketch of(const BoxRows& rows, int64_t row) {
    return rows.values.wide ? of(rows, rows.row<double>(row)) : of(rows, rows.row<float>(row));
  }

  // Whether the IoU of the footprints is above `threshold`, which is 0 or more.
  MMS_INLINE Verdict overlaps(const Sketch& other, float threshold) const {
    const float margin = slack + other.slack;
    if (!(margin < INFINITY)) return Verdict::Unsure;
    const Placed<float> placed(footprint, other.footprint);
    if (placed.apart(margin)) return Verdict::No;
    // An outline that moves by `margin` sweeps no more than that along the shorter perimeter.
    const float error = 4 * margin * (lesser(span(), other.span()) + 2 * margin);
    const float shared = placed.shared_area(), both = footprint.area() + other.footprint.area();
    const float excess = shared - threshold * (both - shared);
    if (!(fabsf(excess) > error + threshold * (error + kRoundings * both))) return Verdict::Unsure;
    return excess > 0 ? Verdict::Yes : Verdict::No;
  }

 private:
  static constexpr float kRoundings = 16 * FLT_EPSILON;

  MMS_INLINE float span() const { return footprint.half_w + footprint.half_h; }

  template <class T>
  static MMS_INLINE Sketch of(const BoxRows& rows, const BoxValues<T>& given) {
    if (given.w <= 0 || given.h <= 0) return {{0, 0, -INFINITY, -INFINITY}, {}, INFINITY};
    const BoxValues<float> box{float(given.x), float(given.y), float(given.w), float(given.h),
                               float(given.angle)};
    const float position = fabsf(box.x) + fabsf(box.y), turn = fabsf(box.angle);
    // Within these bounds, areas neither overflow nor count as empty.
    if (!(lesser(box.w, box.h) > 1e-6f && position + box.w + box.h + turn < 1e12f))
      return {{0, 0, INFINITY, INFINITY}, {}, INFINITY};
    Sketch sketch{{}, Footprint<float>::of(box, rows.clockwise)};
    sketch.slack = kRoundings * sketch.span();
    // Only differences of positions are used, so a position costs nothing unless it was rounded.
    if (sizeof(T) == 8) sketch.slack += FLT_EPSILON * (position + turn * sketch.span());
    const float c = fabsf(sketch.footprint.cosine), s = fabsf(sketch.footprint.sine);
    sketch.reach = {box.x, box.y, (c * box.w + s * box.h) / 2 + sketch.slack,
                    (s * box.w + c * box.h) / 2 + sketch.slack};
    return sketch;
  }
};

}  // namespace mmsparse
