// The geometry of rotated boxes, shared by the CPU and CUDA kernels. Results are those of double,
// since thin or nested boxes lose their overlap to rounding in float. See also sketch.h.
#pragma once

#include <cmath>

#include "common/tensor.h"

namespace mmsparse {

// A float32 or float64 array.
struct Reals {
  void* data;
  bool wide;

  MMS_INLINE double operator[](int64_t i) const { return real_at(data, wide, i); }
  MMS_INLINE float rounded(int64_t i) const {
    return wide ? float(static_cast<const double*>(data)[i]) : static_cast<const float*>(data)[i];
  }
  template <class T>
  MMS_INLINE void store(int64_t i, T value) const {
    if (wide)
      static_cast<double*>(data)[i] = value;
    else
      static_cast<float*>(data)[i] = float(value);
  }
};

template <class T>
MMS_INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
MMS_INLINE T greater(T a, T b) {
  return a > b ? a : b;
}
template <class T>
MMS_INLINE T clamp_to(T value, T limit) {
  return lesser(greater(value, -limit), limit);
}

template <class T>
struct BoxValues {
  T x, y, w, h, angle;
};

template <class T>
struct Footprint {
  T x, y, half_w, half_h, cosine, sine;

  static MMS_INLINE Footprint of(const BoxValues<T>& box, bool clockwise) {
    const T sine = std::sin(box.angle);
    return {box.x, box.y, box.w / 2, box.h / 2, std::cos(box.angle), clockwise ? sine : -sine};
  }
  MMS_INLINE T area() const { return 4 * half_w * half_h; }
};

// One that meets nothing has no area and a negative height.
struct Box : Footprint<double> {
  double z, height;

  // Here z is the bottom face.
  MMS_INLINE bool holds(double px, double py, double pz) const {
    const double dx = px - x, dy = py - y;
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

  // T is the type of the array.
  template <class T>
  MMS_INLINE BoxValues<T> row(int64_t index) const {
    const T *at = static_cast<const T*>(values.data) + index * columns,
            *sides = at + (columns == 7 ? 3 : 2);
    return {at[0], at[1], sides[0], sides[1], at[columns - 1]};
  }

  // A box with an unusable value or without extent meets nothing.
  MMS_INLINE Box load(int64_t row) const {
    const int64_t at = row * columns, sides = at + (columns == 7 ? 3 : 2);
    const double x = values[at], y = values[at + 1], w = values[sides], h = values[sides + 1];
    const double angle = values[at + columns - 1];
    if (!(usable(x) && usable(y) && usable(w) && usable(h) && usable(angle) && w > 0 && h > 0))
      return {{0, 0, 0, 0, 1, 0}, 0, -1};
    Box box{Footprint<double>::of({x, y, w, h, angle}, clockwise), 0, -1};
    if (columns == 7 && usable(values[at + 2]) && usable(values[at + 5])) {
      box.z = values[at + 2];
      box.height = values[at + 5];
    }
    return box;
  }
};

// The integral of clamp_to(y, half_h) dx along the part of an edge where |x| <= half_w.
template <class T>
MMS_INLINE T edge_integral(T x0, T y0, T x1, T y1, T half_w, T half_h) {
  const T from = clamp_to(x0, half_w), to = clamp_to(x1, half_w);
  if (from == to) return 0;
  const T y_from = y0 + (from - x0) / (x1 - x0) * (y1 - y0);
  const T y_to = y1 + (to - x1) / (x1 - x0) * (y1 - y0);
  const T low = lesser(y_from, y_to), high = greater(y_from, y_to);
  const T bottom = clamp_to(low, half_h), top = clamp_to(high, half_h);
  if (bottom == top) return (to - from) * top;
  const T sum = bottom * (bottom - low) + (top - bottom) * (top + bottom) / 2 + top * (high - top);
  return (to - from) * (sum / (high - low));
}

// Footprint b as seen from a, whose centre is the origin and whose sides lie along the axes.
template <class T>
struct Placed {
  Footprint<T> a, b;
  T x, y, c, s, wx, wy, hx, hy;

  MMS_INLINE Placed(const Footprint<T>& a, const Footprint<T>& b) : a(a), b(b) {
    const T dx = b.x - a.x, dy = b.y - a.y;
    x = dx * a.cosine + dy * a.sine, y = dy * a.cosine - dx * a.sine;
    c = a.cosine * b.cosine + a.sine * b.sine, s = a.cosine * b.sine - a.sine * b.cosine;
    constexpr T kRounding = 1e-15;  // parallel boxes are made exactly so
    if (std::abs(s) < kRounding) s = 0, c = 1;
    if (std::abs(c) < kRounding) c = 0, s = 1;
    wx = c * b.half_w, wy = s * b.half_w, hx = -s * b.half_h, hy = c * b.half_h;
  }

  // Whether a gap of `margin` or more parts them along one of their axes.
  MMS_INLINE bool apart(T margin) const {
    using std::abs;
    return abs(x) - margin >= a.half_w + abs(wx) + abs(hx) ||
           abs(y) - margin >= a.half_h + abs(wy) + abs(hy) ||
           abs(x * c + y * s) - margin >= b.half_w + abs(c) * a.half_w + abs(s) * a.half_h ||
           abs(y * c - x * s) - margin >= b.half_h + abs(s) * a.half_w + abs(c) * a.half_h;
  }

  // b's outline, pressed into a, encloses exactly this. Unlike a list of crossing points, that is
  // continuous in the boxes, so shared edges are no special case.
  MMS_INLINE T shared_area() const {
    const T xs[4] = {x + wx + hx, x - wx + hx, x - wx - hx, x + wx - hx};
    const T ys[4] = {y + wy + hy, y - wy + hy, y - wy - hy, y + wy - hy};
    T sum = 0;
    MMS_UNROLL
    for (int i = 0; i < 4; ++i)
      sum += edge_integral(xs[i], ys[i], xs[(i + 1) % 4], ys[(i + 1) % 4], a.half_w, a.half_h);
    return lesser(std::abs(sum), lesser(a.area(), b.area()));
  }
};

enum class Overlap { Iou, Iof, Iou3d };

// Here z is the centre.
MMS_INLINE double overlap_of(const Box& a, const Box& b, Overlap kind) {
  const Placed<double> placed(a, b);
  if (placed.apart(0)) return 0;  // exactly, which an NMS threshold of 0 depends on
  const double shared = placed.shared_area();
  if (kind == Overlap::Iou3d) {
    const double dz = b.z - a.z;
    const double rise =
        lesser(a.height / 2, dz + b.height / 2) - greater(-a.height / 2, dz - b.height / 2);
    const double volume = shared * greater(rise, 0.0);
    return lesser(volume / greater(a.area() * a.height + b.area() * b.height - volume, 1e-6), 1.0);
  }
  if (lesser(a.area(), b.area()) < 1e-14) return 0;
  return lesser(shared / (kind == Overlap::Iof ? a.area() : a.area() + b.area() - shared), 1.0);
}

}  // namespace mmsparse
