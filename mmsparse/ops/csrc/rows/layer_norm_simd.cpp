#include <algorithm>
#include <vector>

#include "common/cpu.h"
#include "rows/layer_norm.h"

namespace mmsparse::MMS_ISA {
namespace {

template <class T>
class RowNorm {
 public:
  RowNorm(const LayerNorm& norm, int channels)
      : channels_(channels), eps_(T(norm.eps)), weight_(channels), bias_(channels) {
    for (int c = 0; c < channels; ++c) {
      weight_[c] = read_channel(norm.weight, c, T(1));
      bias_[c] = read_channel(norm.bias, c, T(0));
    }
  }

  void forward(const T* x, T* out) const {
    const Statistics row = statistics(x);
    const T *weight = weight_.data(), *bias = bias_.data();
#pragma omp simd
    for (int c = 0; c < channels_; ++c) out[c] = row.standard(x[c]) * weight[c] + bias[c];
  }

  // `sums` gains the row's gradients of the weight and then of the bias. `grad_x` may be `grad`.
  void backward(const T* x, const T* grad, T* grad_x, T* sums) const {
    const Statistics row = statistics(x);
    const T* weight = weight_.data();
    T constant = 0, slope = 0;
#pragma omp simd reduction(+ : constant, slope)
    for (int c = 0; c < channels_; ++c) {
      const T moment = grad[c] * row.standard(x[c]);
      sums[c] += moment, sums[channels_ + c] += grad[c];
      constant += grad[c] * weight[c], slope += moment * weight[c];
    }
    constant /= channels_, slope /= channels_;
#pragma omp simd
    for (int c = 0; c < channels_; ++c)
      grad_x[c] = (grad[c] * weight[c] - constant - row.standard(x[c]) * slope) * row.inverse_std;
  }

 private:
  struct Statistics {
    T mean, inverse_std;
    T standard(T value) const { return (value - mean) * inverse_std; }
  };

  Statistics statistics(const T* x) const {
    T sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum)
    for (int c = 0; c < channels_; ++c) sum += x[c];
    const T mean = sum / channels_;
#pragma omp simd reduction(+ : squares)
    for (int c = 0; c < channels_; ++c) squares += (x[c] - mean) * (x[c] - mean);
    return {mean, 1 / std::sqrt(squares / channels_ + eps_)};
  }

  int channels_;
  T eps_;
  std::vector<T> weight_, bias_;
};

void clear_spare_rows(const Context& context, const ResidualShape& shape, void* matrix) {
  const int64_t pitch = int64_t(shape.channels) * size_of(shape.dtype), live = shape.rows.live();
  if (matrix)
    fill_bytes(context, static_cast<char*>(matrix) + live * pitch, 0,
               (shape.rows.capacity - live) * pitch);
}

template <class T>
void forward(const Context& context, const ResidualJob& job) {
  const int channels = job.channels;
  const RowNorm<T> branch_norm(job.branch_norm, channels), norm(job.norm, channels);
  const RowScales<T> scales(job.drop);
  const auto one_row = [&](int row) {
    const int64_t at = int64_t(row) * channels;
    const T* x = static_cast<const T*>(job.x) + at;
    T* total = static_cast<T*>(job.total) + at;
    if (job.branch) {
      const T *branch = static_cast<const T*>(job.branch) + at, scale = scales[row];
      if (job.branch_norm.present) branch_norm.forward(branch, total), branch = total;
#pragma omp simd
      for (int c = 0; c < channels; ++c) total[c] = x[c] + scale * branch[c];
    } else {
      std::copy_n(x, channels, total);
    }
    if (job.norm.present) norm.forward(total, static_cast<T*>(job.normed) + at);
  };
  parallel_for(context, job.rows.live(), ceil_div(1 << 15, channels),
               [&](int64_t begin, int64_t end) {
                 for (int64_t row = begin; row < end; ++row) one_row(int(row));
               });
  clear_spare_rows(context, job, job.total);
  clear_spare_rows(context, job, job.normed);
}

template <class T>
void backward(const Context& context, const ResidualGradJob& job) {
  const int64_t channels = job.channels, rows = job.rows.live();
  const RowNorm<T> branch_norm(job.branch_norm, job.channels), norm(job.norm, job.channels);
  const RowScales<T> scales(job.drop);
  const auto one_row = [&](int row, T* sums) {
    const auto row_of = [&](const void* matrix) {
      return static_cast<const T*>(matrix) + row * channels;
    };
    T* grad_x = static_cast<T*>(job.grad_x) + row * channels;
    if (job.norm.present)
      norm.backward(row_of(job.total), row_of(job.grad_normed), grad_x, sums + kWeight * channels);
    else
      std::fill_n(grad_x, channels, T(0));
    if (job.grad_total) {
      const T* grad_total = row_of(job.grad_total);
#pragma omp simd
      for (int c = 0; c < channels; ++c) grad_x[c] += grad_total[c];
    }
    if (!job.grad_branch) return;
    T* grad_branch = static_cast<T*>(job.grad_branch) + row * channels;
    const T scale = scales[row];
#pragma omp simd
    for (int c = 0; c < channels; ++c) grad_branch[c] = scale * grad_x[c];
    if (job.branch_norm.present)
      branch_norm.backward(row_of(job.branch), grad_branch, grad_branch,
                           sums + kBranchWeight * channels);
  };
  T* partials = static_cast<T*>(job.partials);
  const int64_t pitch = kNormParameters * channels;
  parallel_for(context, job.parts, 1, [&](int64_t part, int64_t) {
    std::fill_n(partials + part * pitch, pitch, T(0));
    for (int64_t row = part * rows / job.parts; row < (part + 1) * rows / job.parts; ++row)
      one_row(int(row), partials + part * pitch);
  });
  for (int64_t column = 0; column < pitch; ++column) {
    double sum = 0;
    for (int part = 0; part < job.parts; ++part) sum += partials[part * pitch + column];
    write_channel(job.grad_parameters[column / channels], column % channels, sum);
  }
  clear_spare_rows(context, job, job.grad_x);
  clear_spare_rows(context, job, job.grad_branch);
}

}  // namespace

void add_layer_norm(const Context& context, const ResidualJob& job) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) { forward<decltype(zero)>(context, job); });
}

void add_layer_norm_backward(const Context& context, const ResidualGradJob& job) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) { backward<decltype(zero)>(context, job); });
}

}  // namespace mmsparse::MMS_ISA
