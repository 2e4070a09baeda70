// B-spline sampling between points and grids, and its prefilter.
#pragma once

#include <vector>

#include "common/context.h"

namespace mmsparse {

constexpr int kMaxOrder = 7;
constexpr int kMaxSplineAxis = 1 << 29;  // keeps two periods of any boundary within an int

enum class Bound { Zero, Replicate, Dct1, Dct2, Dst1, Dst2, Dft };

// Fields of fewer than three axes are given leading axes like this default one.
struct SplineAxis {
  int size = 1, order = 0;
  Bound bound = Bound::Zero;
  double low = -1, high = 1;  // samples count strictly between these
};

// A tensor of the axes (batch, channel, three of space or of samples, component).
struct Strided {
  bool present;
  void* data;
  int64_t batch, channel, axes[3], component;

  template <class T, class Offset>
  MMS_INLINE T* at(Offset item, const Offset (&position)[3]) const {
    return static_cast<T*>(data) + (item * Offset(batch) + position[0] * Offset(axes[0]) +
                                    position[1] * Offset(axes[1]) + position[2] * Offset(axes[2]));
  }
};

// How CUDA threads add to `pushed`. Repeatable sums take two sweeps: one finds each cell's largest
// term, and one adds the terms as integer multiples of a fraction of that.
enum class Adding { Floats, Largest, Integers };

// Every op and adjoint is a derivative of one sum, that of values[s] W(s, i) field[i] over samples
// s and nodes i. `pulled` is its gradient by the values, `pushed` by the field and `grid_grad` by
// the grid, and one sweep gives any of them. If `sloped`, W is the weights' spatial gradient, so
// that `values` and `pulled` have a component for each axis.
struct SplineJob {
  DType dtype;
  int dims;
  bool sloped, absolute;
  bool wide;  // some offset needs 64 bits
  int64_t batch, channels, samples[3];
  SplineAxis axes[3];
  Strided grid, field, values, pulled, pushed, grid_grad;

  Adding adding;
  int64_t cells;    // of `pushed`, which is dense
  int bits, words;  // an integer term has `words` parts of `bits` bits
  int64_t* sums;    // (cells, words)

  MMS_INLINE bool gathers() const { return pulled.present || grid_grad.present; }
};

// The recursive filter that undoes a spline's smoothing, along one axis.
struct PrefilterJob {
  DType dtype;
  const void* source;
  void* out;  // may be `source`
  Bound bound;
  bool transposed;
  int size, pole_count;
  int64_t source_step, out_step;
  struct Pole {
    double z;
    int terms;       // that give the sum over an endless line, to rounding,
    double repeats;  // once multiplied by this
  } poles[kMaxOrder / 2];

  int64_t lines;
  int others;  // the axes that number the lines, the fastest first
  int64_t shape[Tensor::kMaxDims], source_strides[Tensor::kMaxDims], out_strides[Tensor::kMaxDims];

  MMS_INLINE void find_line(int64_t line, int64_t& in_source, int64_t& in_out) const {
    in_source = in_out = 0;
    for (int axis = 0; axis < others; line /= shape[axis++]) {
      in_source += line % shape[axis] * source_strides[axis];
      in_out += line % shape[axis] * out_strides[axis];
    }
  }
};

// clang-format off
MMS_SIMD_LAUNCHERS(
    void sweep_spline(const Context&, const SplineJob& job);
    void clear_spline_sums(const Context&, void* sums, int64_t bytes);
    void prefilter_axis(const Context&, const PrefilterJob& job);)
// clang-format on
namespace cuda {
void round_spline_sums(const Context&, const SplineJob& job);
}  // namespace cuda

// The tensors may have any strides, and the three results are optional. Batch items may share a
// field and `pushed`, which must be dense. Returns the number of bits in an offset.
int spline_sweep(const Tensor& grid, const Tensor& field, const Tensor& values,
                 const Tensor& pulled, const Tensor& pushed, const Tensor& grid_grad,
                 const std::vector<int>& orders, const std::vector<int>& bounds, int extrapolate,
                 bool sloped, bool absolute, bool repeatable);
void spline_prefilter(const Tensor& source, const Tensor& out, int axis, int order, int bound,
                      bool transposed);

template <class Module>
void bind_spline(Module& module) {
  module.def("spline_sweep", &spline_sweep);
  module.def("spline_prefilter", &spline_prefilter);
}

}  // namespace mmsparse
