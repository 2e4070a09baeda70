#include "spline/spline.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <utility>

#include "common/call.h"
#include "spline/bounds.h"

namespace mmsparse {
namespace {

using Sizes = std::vector<int64_t>;

DType real_type(const Call& call, const char* name, const Tensor& tensor) {
  const DType dtype = accumulator_of(tensor.dtype);
  call.expect_strided(name, tensor, dtype);
  for (int axis = 0; axis < tensor.ndim; ++axis)
    call.check(tensor.strides[axis] >= 0, name, " has a negative stride");
  return dtype;
}

Bound read_bound(const Call& call, int order, int bound) {
  call.check(in_range(order, kMaxOrder + 1), "the order ", order, " is unknown");
  call.check(in_range(bound, int(Bound::Dft) + 1), "the boundary ", bound, " is unknown");
  return Bound(bound);
}

// The largest offset of an element.
int64_t reach_of(const Tensor& tensor) {
  if (!tensor.numel()) return -1;
  int64_t reach = 0;
  for (int axis = 0; axis < tensor.ndim; ++axis)
    reach += (tensor.shape[axis] - 1) * tensor.strides[axis];
  return reach;
}

// The nearest number of `dtype` that is not nearer to 0, so that comparing with it is exact.
double rounded_outwards(double limit, DType dtype) {
  const float near = float(limit);
  if (dtype == DType::Float64) return limit;
  return std::abs(near) >= std::abs(limit) ? near : std::nextafter(near, 2 * near);
}

SplineAxis read_axis(const Call& call, DType dtype, int64_t size, int order, int bound,
                     int extrapolate) {
  call.check(size <= kMaxSplineAxis, "an axis of the field may have at most ", kMaxSplineAxis,
             " cells, got ", size);
  const Bound rule = read_bound(call, order, bound);
  if (!size) return {1, order, rule, 0, 0};  // no sample counts
  const double margin = extrapolate == 0 ? 0.05 : extrapolate == 2 ? 0.55 : INFINITY;
  return {int(size), order, rule, rounded_outwards(-margin, dtype),
          rounded_outwards(size - 1 + margin, dtype)};
}

// Reads the tensors of a sweep into a job. Kernels take one batch axis: axes are merged into one
// where the strides allow it, and run() loops over those that remain.
class SweepPlan {
 public:
  SplineJob job = {};

  SweepPlan(const Call& call, const Tensor& grid, const Tensor& volume, int dims)
      : call_(call), batch_axes_(grid.ndim - dims - 1) {
    job.dtype = real_type(call, "grid", grid);
    job.dims = dims;
    call.check(batch_axes_ >= 0, "grid must have ", dims, " sample axes and one of components");
    call.check(volume.ndim == grid.ndim, "the field must have as many axes as grid");
    batch_shape_.assign(grid.shape, grid.shape + batch_axes_);
    sample_shape_.assign(grid.shape + batch_axes_, grid.shape + batch_axes_ + dims);
    field_shape_.assign(volume.shape + batch_axes_ + 1, volume.shape + volume.ndim);
    job.channels = volume.shape[batch_axes_];
    job.wide = grid.numel() / dims > INT_MAX || job.channels > INT_MAX / 2;
    std::fill_n(job.samples, 3, 1);
    for (int axis = dims - 1, slot = 2; axis >= 0; --axis)
      if (sample_shape_[axis] != 1) job.samples[slot--] = sample_shape_[axis];
  }

  void read_volume(const char* name, const Tensor& tensor, Strided SplineJob::* member) {
    if (!read(name, tensor, member, true, field_shape_, false)) return;
    for (int axis = 0; axis < job.dims; ++axis)
      (job.*member).axes[3 - job.dims + axis] = stride(tensor, batch_axes_ + 1 + axis);
  }

  // Sample axes of length 1 are left out, so that the last axis is one worth walking along.
  void read_samples(const char* name, const Tensor& tensor, Strided SplineJob::* member,
                    bool channels, bool components) {
    if (!read(name, tensor, member, channels, sample_shape_, components)) return;
    for (int axis = job.dims - 1, slot = 2; axis >= 0; --axis)
      if (sample_shape_[axis] != 1)
        (job.*member).axes[slot--] = tensor.strides[batch_axes_ + channels + axis];
  }

  // Calls launch(job) until every batch item is done.
  template <class Launch>
  void run(Launch launch) const {
    Sizes shape = batch_shape_;
    int inner = -1;
    for (int axis = batch_axes_ - 1, merged = -1; axis >= 0; --axis) {
      if (shape[axis] == 1) continue;
      const auto continues = [&](const Operand& operand) {
        return stride(*operand.tensor, axis) == shape[merged] * stride(*operand.tensor, merged);
      };
      if (merged >= 0 && std::all_of(operands_.begin(), operands_.end(), continues))
        shape[merged] *= std::exchange(shape[axis], 1);
      else
        merged = axis;
      if (inner < 0 || shape[merged] > shape[inner]) inner = merged;
    }
    SplineJob part = job;
    part.batch = inner < 0 ? 1 : std::exchange(shape[inner], 1);
    int64_t parts = 1;
    for (const int64_t size : shape) parts *= size;
    for (int64_t number = 0; number < parts; ++number) {
      for (const auto& [tensor, member] : operands_) {
        int64_t offset = 0, rest = number;
        for (int axis = 0; axis < batch_axes_; rest /= shape[axis++])
          offset += rest % shape[axis] * stride(*tensor, axis);
        (part.*member).data = static_cast<char*>(tensor->data) + offset * size_of(job.dtype);
        (part.*member).batch = inner < 0 ? 0 : stride(*tensor, inner);
      }
      launch(part);
    }
  }

 private:
  struct Operand {
    const Tensor* tensor;
    Strided SplineJob::* member;
  };

  static int64_t stride(const Tensor& tensor, int axis) {
    return tensor.shape[axis] > 1 && tensor.numel() ? tensor.strides[axis] : 0;
  }

  bool read(const char* name, const Tensor& tensor, Strided SplineJob::* member, bool channels,
            const Sizes& space, bool components) {
    if (!tensor) return false;
    call_.expect_strided(name, tensor, job.dtype);
    real_type(call_, name, tensor);
    Sizes shape = batch_shape_;
    if (member == &SplineJob::field || member == &SplineJob::pushed)
      for (int axis = 0; axis < batch_axes_; ++axis)
        if (tensor.shape[axis] == 1) shape[axis] = 1;
    if (channels) shape.push_back(job.channels);
    shape.insert(shape.end(), space.begin(), space.end());
    if (components) shape.push_back(job.dims);
    call_.check(std::equal(shape.begin(), shape.end(), tensor.shape, tensor.shape + tensor.ndim),
                "the shape of ", name, " does not fit the other tensors");
    job.wide |= reach_of(tensor) > INT_MAX ||
                *std::max_element(tensor.strides, tensor.strides + tensor.ndim) > INT_MAX;
    job.*member = {true, tensor.data, 0, channels ? stride(tensor, batch_axes_) : 0};
    if (components) (job.*member).component = stride(tensor, tensor.ndim - 1);
    operands_.push_back({&tensor, member});
    return true;
  }

  const Call& call_;
  int batch_axes_;
  Sizes batch_shape_, sample_shape_, field_shape_;
  std::vector<Operand> operands_;
};

// The cells of `pushed`, which must have no gaps and overlap only along its batch axes.
int64_t dense_cells(const Call& call, const Tensor& pushed, int batch_axes) {
  if (!pushed.numel()) return 0;
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int axis = 0; axis < pushed.ndim; ++axis)
    if (pushed.shape[axis] > 1 && (axis >= batch_axes || pushed.strides[axis]))
      axes.emplace_back(pushed.strides[axis], pushed.shape[axis]);
  std::sort(axes.begin(), axes.end());
  int64_t cells = 1;
  for (const auto& [stride, size] : axes) {
    call.check(stride == cells, "pushed must be dense");
    cells *= size;
  }
  return cells;
}

// Integers add up to the same bits in any order.
void sweep_repeatably(Call& call, SweepPlan& plan, int64_t samples) {
  SplineJob& job = plan.job;
  double terms = double(samples);  // the most that one cell can get
  for (const SplineAxis& axis : job.axes) terms *= axis.order + 1;
  job.bits = std::max(1, 61 - std::ilogb(terms));
  job.words = job.dtype == DType::Float64 || job.bits < 32 ? 2 : 1;
  job.sums = call.scratch<int64_t>(job.cells * job.words);
  MMS_RUN_CUDA(call, clear_spline_sums, job.sums, job.cells * job.words * sizeof(int64_t));
  for (const Adding adding : {Adding::Largest, Adding::Integers}) {
    job.adding = adding;
    plan.run([&](const SplineJob& part) { MMS_RUN_CUDA(call, sweep_spline, part); });
    job.pulled.present = job.grid_grad.present = false;
  }
  MMS_RUN_CUDA(call, round_spline_sums, job);
}

// The roots within the unit circle of the polynomial whose coefficients are the B-spline's values
// at the integers, for orders 2 to 7.
constexpr double kPoles[][kMaxOrder / 2] = {
    {-0.1715728752538099},
    {-0.2679491924311227},
    {-0.36134122590022016, -0.013725429297339121},
    {-0.4305753470999738, -0.04309628820326465},
    {-0.48829458930304476, -0.08167927107623751, -0.0014141518083258177},
    {-0.5352804307964382, -0.12255461519232669, -0.009148694809608277},
};

}  // namespace

int spline_sweep(const Tensor& grid, const Tensor& field, const Tensor& values,
                 const Tensor& pulled, const Tensor& pushed, const Tensor& grid_grad,
                 const std::vector<int>& orders, const std::vector<int>& bounds, int extrapolate,
                 bool sloped, bool absolute, bool repeatable) {
  Call call("spline sampling", grid);
  const int dims = int(orders.size());
  call.check(dims >= 1 && dims <= 3 && bounds.size() == orders.size(),
             "there must be an order and a boundary for each of 1 to 3 axes");
  call.check(in_range(extrapolate, 3), "extrapolate must be 0, 1 or 2, got ", extrapolate);
  call.check(field || (pushed && !pulled && !grid_grad), "these results need the field");
  call.check(values || (!pushed && !grid_grad), "these results need the values");
  const Tensor& volume = field ? field : pushed;
  SweepPlan plan(call, grid, volume, dims);
  SplineJob& job = plan.job;
  job.sloped = sloped, job.absolute = absolute;
  for (int axis = 0; axis < dims; ++axis)
    job.axes[3 - dims + axis] = read_axis(call, job.dtype, volume.shape[volume.ndim - dims + axis],
                                          orders[axis], bounds[axis], extrapolate);
  plan.read_samples("grid", grid, &SplineJob::grid, false, true);
  plan.read_volume("input", field, &SplineJob::field);
  plan.read_samples("input", values, &SplineJob::values, true, sloped);
  plan.read_samples("pulled", pulled, &SplineJob::pulled, true, sloped);
  plan.read_volume("pushed", pushed, &SplineJob::pushed);
  plan.read_samples("grid_grad", grid_grad, &SplineJob::grid_grad, false, true);
  job.cells = dense_cells(call, pushed, grid.ndim - dims - 1);
  job.pushed.present = job.cells > 0;
  MMS_RUN_SIMD(call, clear_spline_sums, pushed.data, job.cells * size_of(job.dtype));

  if (grid.numel() && (job.gathers() || job.pushed.present)) {
    if (repeatable && job.pushed.present && call.on_cuda())
      sweep_repeatably(call, plan, grid.numel() / dims);
    else
      plan.run([&](const SplineJob& part) { MMS_RUN_SIMD(call, sweep_spline, part); });
  }
  return job.wide ? 64 : 32;
}

void spline_prefilter(const Tensor& source, const Tensor& out, int axis, int order, int bound,
                      bool transposed) {
  Call call("spline_coeff_nd", source);
  PrefilterJob job{real_type(call, "input", source), source.data, out.data,
                   read_bound(call, order, bound)};
  call.expect_strided("out", out, job.dtype);
  real_type(call, "out", out);
  call.check(std::equal(source.shape, source.shape + source.ndim, out.shape, out.shape + out.ndim),
             "out must have the shape of input");
  call.check(in_range(axis, source.ndim), "input has no axis ", axis);
  call.check(order >= 2 &&
                 (job.bound == Bound::Dct1 || job.bound == Bound::Dct2 || job.bound == Bound::Dft),
             "the filter takes orders from 2, and the boundaries dct1, dct2 and dft");
  call.check(source.shape[axis] >= 2 && source.shape[axis] <= kMaxSplineAxis,
             "a filtered axis must have 2 to ", kMaxSplineAxis, " cells, got ", source.shape[axis]);
  job.transposed = transposed && job.bound == Bound::Dct1;  // the other solves are symmetric
  job.size = int(source.shape[axis]);
  job.source_step = source.strides[axis], job.out_step = out.strides[axis];
  job.lines = source.numel() / job.size;

  const int period = period_of(job.size, job.bound);
  const double negligible = job.dtype == DType::Float64 ? 1e-17 : 1e-9;
  job.pole_count = order / 2;
  for (int i = 0; i < job.pole_count; ++i) {
    const double z = kPoles[order - 2][i];
    const int terms = std::min(period, int(std::log(negligible) / std::log(-z)) + 1);
    job.poles[i] = {z, terms, 1 / (1 - std::pow(z, period))};
  }

  std::vector<int> others;
  for (int other = 0; other < out.ndim; ++other) {
    call.check(out.shape[other] < 2 || out.strides[other] || !job.lines,
               "cannot write into an expanded tensor");
    if (other != axis && out.shape[other] > 1) others.push_back(other);
  }
  std::sort(others.begin(), others.end(),
            [&](int a, int b) { return out.strides[a] < out.strides[b]; });
  for (const int other : others) {
    job.shape[job.others] = out.shape[other];
    job.source_strides[job.others] = source.strides[other];
    job.out_strides[job.others++] = out.strides[other];
  }
  if (job.lines) MMS_RUN_SIMD(call, prefilter_axis, job);
}

}  // namespace mmsparse
