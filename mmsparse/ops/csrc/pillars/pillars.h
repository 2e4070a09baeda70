// The whole encoder of PointPillars at inference: from pillars of points to a map.
#pragma once

#include "common/affine.h"
#include "common/context.h"

namespace mmsparse {

// A point's features are its offset from the pillar's centre, its values after x, y and z, its
// offset from the pillar's mean, and the first offset again. The two offsets differ by the same
// vector throughout a pillar, so that part of the product is taken once, after the maximum.
struct PillarJob {
  int pillars, slots, values, channels;
  int samples, height, width;
  const float* points;         // (pillars, slots, values)
  const int *coords, *counts;  // (pillars, 4) as sample, z, y, x, and (pillars,)
  const float *origin, *step;  // (3,): the centre of cell 0, and a cell's sides
  const float* weight;         // (channels, values + 6)
  Affine norm;
  float* folded;  // scratch, (values + 4, channels): for a point, for centre - mean, and the shift
  DType dtype;
  void* out;  // (samples, height, width, channels)

  struct Pillar {
    const float* points;
    int count;  // 0 for one that is left out
    int64_t cell;
    float centre[3], from_mean[3];
  };

  MMS_INLINE int64_t out_bytes() const {
    return int64_t(samples) * height * width * channels * size_of(dtype);
  }

  template <class Read>
  MMS_INLINE void fold(int channel, Read read) const {
    float scale, shift;
    norm.fold(read, scale, shift);
    const float* own = weight + int64_t(channel) * (values + 6);
    float* to = folded + channel;
    for (int i = 0; i < values + 3; ++i, to += channels)
      *to = scale * (i < 3 ? own[i] + own[values + i] + own[values + 3 + i] : own[i]);
    *to = shift;
  }

  MMS_INLINE Pillar pillar(int64_t row) const {
    const int* at = coords + 4 * row;
    if (counts[row] <= 0 || !in_range(at[0], samples) || !in_range(at[2], height) ||
        !in_range(at[3], width))
      return {};
    Pillar found{points + row * slots * values, counts[row] < slots ? counts[row] : slots,
                 (int64_t(at[0]) * height + at[2]) * width + at[3]};
    MMS_UNROLL
    for (int axis = 0; axis < 3; ++axis)
      found.centre[axis] = at[3 - axis] * step[axis] + origin[axis];
    for (int64_t slot = 0; slot < found.count; ++slot) {
      MMS_UNROLL
      for (int axis = 0; axis < 3; ++axis)
        found.from_mean[axis] += found.centre[axis] - found.points[slot * values + axis];
    }
    MMS_UNROLL
    for (int axis = 0; axis < 3; ++axis) found.from_mean[axis] /= found.count;
    return found;
  }

  // NaN wins, as in torch.
  static MMS_INLINE float larger(float a, float b) { return a > b || a != a ? a : b; }

  MMS_INLINE float encode(const Pillar& pillar, int channel) const {
    const auto factor = [&](int64_t i) { return folded[i * channels + channel]; };
    float best = -INFINITY;
    for (int64_t slot = 0; slot < pillar.count; ++slot) {
      const float* point = pillar.points + slot * values;
      float sum = 0;
      MMS_UNROLL
      for (int i = 0; i < 3; ++i) sum += (point[i] - pillar.centre[i]) * factor(i);
      for (int i = 3; i < values; ++i) sum += point[i] * factor(i);
      best = larger(best, sum);
    }
    MMS_UNROLL
    for (int i = 0; i < 3; ++i) best += pillar.from_mean[i] * factor(values + i);
    if (pillar.count < slots) best = larger(best, 0);  // empty slots take part
    return larger(best + factor(values + 3), 0);
  }
};

MMS_LAUNCHERS(void pillar_map(const Context&, const PillarJob& job);)

void pillar_map(const Tensor& points, const Tensor& coords, const Tensor& counts,
                const Tensor& origin, const Tensor& step, const Tensor& weight, const Tensor& gamma,
                const Tensor& beta, const Tensor& mean, const Tensor& variance, double eps,
                const Tensor& out);

template <class Module>
void bind_pillars(Module& module) {
  module.def("pillar_map", &pillar_map);
}

}  // namespace mmsparse
