// The geometry of rotated boxes, shared by the CPU and CUDA kernels. All of it is in double, since
// thin, nested or distant boxes lose their overlap to rounding in float.
#pragma once

#include <cmath>

#include "common/tensor.h"

namespace mmsparse {

// A float32 or float64 array.
struct Reals {
  void* data;
  bool wide;

  MMS_INLINE double operator[](int64_t i) const { return real_at(data, wide, i); }
  MMS_INLINE void store(int64_t i, double value) const {
    if (wide)
      static_cast<double*>(data)[i] = value;
    else
      static_cast<float*>(data)[i] = float(value);
  }
};

// An upright rectangle around a footprint. It rules out most pairs at little cost.
struct Reach {
  double x, y, half_x, half_y;

  MMS_INLINE bool meets(const Reach& other) const {
    return (fabs(other.x - x) < half_x + other.half_x) &
           (fabs(other.y - y) < half_y + other.half_y);
  }
};

struct Box {
  Reach reach;
  double half_w, half_h, cosine, sine;
  double z, height;

  MMS_INLINE double area() const { return 4 * half_w * half_h; }

  // Here z is the bottom face.
  MMS_INLINE bool holds(double px, double py, double pz) const {
    if (!reach.meets({px, py, 0, 0})) return false;
    const double dx = px - reach.x, dy = py - reach.y;
    return pz >= z && pz <= z + height && fabs(dx * cosine + dy * sine) < half_w &&
           fabs(dy * cosine - dx * sine) < half_h;
  }
};

// Rows of (x, y, w, h, angle) or (x, y, z, w, h, height, angle).
struct BoxRows {
  Reals values;
  int64_t count;
  int columns;
  bool clockwise;

  // False for NaN too. The bound keeps volumes finite.
  static MMS_INLINE bool usable(double value) { return fabs(value) < 1e100; }

  // A box with an unusable value or without extent meets nothing.
  MMS_INLINE Box load(int64_t row) const {
    const int64_t at = row * columns, sides = at + (columns == 7 ? 3 : 2);
    const double x = values[at], y = values[at + 1], w = values[sides], h = values[sides + 1];
    const double angle = values[at + columns - 1];
    Box box{{0, 0, -1e300, -1e300}, 0, 0, 1, 0, 0, -1};
    if (!(usable(x) && usable(y) && usable(w) && usable(h) && usable(angle) && w > 0 && h > 0))
      return box;
    box.half_w = w / 2;
    box.half_h = h / 2;
    box.cosine = cos(angle);
    box.sine = clockwise ? sin(angle) : -sin(angle);
    const double c = fabs(box.cosine), s = fabs(box.sine);
    box.reach = {x, y, c * box.half_w + s * box.half_h, s * box.half_w + c * box.half_h};
    if (columns == 7 && usable(values[at + 2]) && usable(values[at + 5])) {
      box.z = values[at + 2];
      box.height = values[at + 5];
    }
    return box;
  }
};

MMS_INLINE double lesser(double a, double b) { return a < b ? a : b; }
MMS_INLINE double greater(double a, double b) { return a > b ? a : b; }
MMS_INLINE double clamp_to(double value, double limit) {
  return lesser(greater(value, -limit), limit);
}

// The integral of clamp_to(y, half_h) dx along the part of an edge where |x| <= half_w.
MMS_INLINE double edge_integral(double x0, double y0, double x1, double y1, double half_w,
                                double half_h) {
  const double from = clamp_to(x0, half_w), to = clamp_to(x1, half_w);
  if (from == to) return 0;
  const double y_from = y0 + (from - x0) / (x1 - x0) * (y1 - y0);
  const double y_to = y1 + (to - x1) / (x1 - x0) * (y1 - y0);
  const double low = lesser(y_from, y_to), high = greater(y_from, y_to);
  const double bottom = clamp_to(low, half_h), top = clamp_to(high, half_h);
  if (bottom == top) return (to - from) * top;
  const double sum =
      bottom * (bottom - low) + (top - bottom) * (top + bottom) / 2 + top * (high - top);
  return (to - from) * (sum / (high - low));
}

// The area that two footprints share: b's outline, pressed into a, encloses exactly that. Unlike
// a list of crossing points, this is continuous in the boxes, so shared edges are no special case.
MMS_INLINE double shared_area(const Box& a, const Box& b) {
  const double dx = b.reach.x - a.reach.x, dy = b.reach.y - a.reach.y;
  const double x = dx * a.cosine + dy * a.sine, y = dy * a.cosine - dx * a.sine;
  double c = a.cosine * b.cosine + a.sine * b.sine, s = a.cosine * b.sine - a.sine * b.cosine;
  constexpr double kRounding = 1e-15;  // parallel boxes are made exactly so
  if (fabs(s) < kRounding) s = 0, c = 1;
  if (fabs(c) < kRounding) c = 0, s = 1;
  const double wx = c * b.half_w, wy = s * b.half_w, hx = -s * b.half_h, hy = c * b.half_h;
  // A separating axis gives an exact zero, which an NMS threshold of 0 depends on.
  if (fabs(x) >= a.half_w + fabs(wx) + fabs(hx) || fabs(y) >= a.half_h + fabs(wy) + fabs(hy) ||
      fabs(x * c + y * s) >= b.half_w + fabs(c) * a.half_w + fabs(s) * a.half_h ||
      fabs(y * c - x * s) >= b.half_h + fabs(s) * a.half_w + fabs(c) * a.half_h)
    return 0;
  const double xs[4] = {x + wx + hx, x - wx + hx, x - wx - hx, x + wx - hx};
  const double ys[4] = {y + wy + hy, y - wy + hy, y - wy - hy, y + wy - hy};
  double sum = 0;
  MMS_UNROLL
  for (int i = 0; i < 4; ++i)
    sum += edge_integral(xs[i], ys[i], xs[(i + 1) % 4], ys[(i + 1) % 4], a.half_w, a.half_h);
  return lesser(fabs(sum), lesser(a.area(), b.area()));
}

enum class Overlap { Iou, Iof, Iou3d };

// For boxes whose reaches meet. Here z is the centre.
MMS_INLINE double overlap_of(const Box& a, const Box& b, Overlap kind) {
  const double shared = shared_area(a, b);
  if (kind == Overlap::Iou3d) {
    const double dz = b.z - a.z;
    const double rise =
        lesser(a.height / 2, dz + b.height / 2) - greater(-a.height / 2, dz - b.height / 2);
    const double volume = shared * greater(rise, 0);
    return lesser(volume / greater(a.area() * a.height + b.area() * b.height - volume, 1e-6), 1);
  }
  if (lesser(a.area(), b.area()) < 1e-14) return 0;
  return lesser(shared / (kind == Overlap::Iof ? a.area() : a.area() + b.area() - shared), 1);
}

}  // namespace mmsparse
