// Batch norm over (rows, channels), fused with what follows it: relu(norm(x) + residual).
#pragma once

#include "common/affine.h"
#include "common/context.h"

namespace mmsparse {

// The rows of the (kStatistics, channels) tensor that backward is given:
// y = (x - mean) * scale + beta.
enum Statistic { kMean, kInverseStd, kScale, kBeta, kStatistics };

// Processes that share their statistics run in two stages, and add up `totals` in between.
enum class Stage { Whole, Sums, Apply };

struct NormShape {
  DType dtype;
  Rows rows;
  int channels;
  bool training;  // statistics come from the batch
  bool relu;
  void* statistics;  // of the accumulator type, like `partials`
  int parts;         // the rows are summed in this many parts
  void* partials;    // (parts + 1, 2, channels)
  Stage stage;
  double* totals;  // (2 * channels + 1,): first sums, second sums, and the number of rows

  MMS_INLINE void write_totals(int c, double first, double second) const {
    totals[c] = first, totals[channels + c] = second;
    if (c == 0) totals[2 * channels] = rows.live();
  }
  MMS_INLINE void read_totals(int c, double& first, double& second, double& count) const {
    first = totals[c], second = totals[channels + c], count = totals[2 * channels];
  }
};

// What a channel's parameters and running statistics hold.
struct ChannelState {
  double gamma, beta, mean, variance;
};

// y = (x - mean) * scale + beta.
struct Normalizer {
  double mean, scale, beta;
};

// grad_x = (g - constant - (x - mean) * slope) * scale.
struct GradTerms {
  double constant, slope;
};

struct NormJob : NormShape {
  const void *x, *residual;
  void* out;
  ChannelVector gamma, beta, running_mean, running_var;
  int64_t* batches_tracked;
  double momentum, eps;

  // Turns a channel's sums of (x - pivot) and its square into statistics. Of the threads that do
  // so for one channel, one `records` them.
  template <class Sum, class Write>
  MMS_INLINE Normalizer finish(int c, const ChannelState& state, double pivot, double sum,
                               double squares, Write write, bool records = true) const {
    double rows = this->rows.live();
    if (stage == Stage::Sums) {  // pivots differ between processes, so these are sums about zero
      if (!rows) pivot = 0;
      if (records) write_totals(c, sum + rows * pivot, squares + pivot * (2 * sum + rows * pivot));
      return {};
    }
    if (stage == Stage::Apply) pivot = 0, read_totals(c, sum, squares, rows);
    double mean = state.mean, variance = state.variance;
    if (training && rows) {
      const double shift = sum / rows, spread = squares / rows - shift * shift;
      mean = pivot + shift;
      variance = spread < 0 ? 0 : spread;
    }
    const double inverse_std = 1 / std::sqrt(variance + eps);
    const Normalizer normalizer{mean, inverse_std * state.gamma, state.beta};
    if (!records) return normalizer;
    if (training && rows > 1) {  // one row has no variance to learn from
      const double kept = 1 - momentum;
      if (running_mean.data) write(running_mean, kept * state.mean + momentum * mean);
      if (running_var.data)
        write(running_var, kept * state.variance + momentum * variance * rows / (rows - 1));
    }
    if (training && rows && batches_tracked && c == 0) ++*batches_tracked;
    Sum* to = static_cast<Sum*>(statistics) + c;
    to[kMean * channels] = Sum(mean);
    to[kInverseStd * channels] = Sum(inverse_std);
    to[kScale * channels] = Sum(normalizer.scale);
    to[kBeta * channels] = Sum(state.beta);
    return normalizer;
  }
};

// After a residual, the ReLU's mask comes from `out`, and the masked gradient is the residual's.
// Otherwise the mask is computed again from `x`, which saves a read.
struct NormGradJob : NormShape {
  const void *x, *grad, *out;
  void *grad_x, *grad_residual;
  ChannelVector grad_gamma, grad_beta;
  int grad_pitch;  // values from one row of `grad` to the next; on the CPU, `channels`

  // The same, from a channel's sums of g and g * (x - mean).
  template <class Write>
  MMS_INLINE GradTerms finish(int c, double inverse_std, double sum, double moment, Write write,
                              bool records = true) const {
    double rows = this->rows.live();
    if (stage == Stage::Apply) {
      read_totals(c, sum, moment, rows);
    } else if (records) {  // as with any parameter, these gradients are of this process's rows
                           // alone
      if (grad_gamma.data) write(grad_gamma, moment * inverse_std);
      if (grad_beta.data) write(grad_beta, sum);
      if (stage == Stage::Sums) write_totals(c, sum, moment);
    }
    if (!training || !rows) return {};
    return {sum / rows, moment * inverse_std * inverse_std / rows};
  }
};

// clang-format off
MMS_SIMD_LAUNCHERS(
    void batch_norm(const Context&, const NormJob& job);
    void batch_norm_backward(const Context&, const NormGradJob& job);)
// clang-format on

void batch_norm(const Tensor& x, const Tensor& count, const Tensor& gamma, const Tensor& beta,
                const Tensor& running_mean, const Tensor& running_var,
                const Tensor& batches_tracked, bool training, double momentum, double eps,
                const Tensor& residual, bool relu, const Tensor& out, const Tensor& statistics);
void batch_norm_backward(const Tensor& x, const Tensor& count, const Tensor& grad,
                         const Tensor& out, const Tensor& statistics, bool training, bool relu,
                         const Tensor& grad_x, const Tensor& grad_residual,
                         const Tensor& grad_gamma, const Tensor& grad_beta);
// One `Stage` of the same. Both stages take the same tensors, and x may have no rows.
void batch_norm_stage(int stage, const Tensor& totals, const Tensor& x, const Tensor& count,
                      const Tensor& gamma, const Tensor& beta, const Tensor& running_mean,
                      const Tensor& running_var, const Tensor& batches_tracked, bool training,
                      double momentum, double eps, const Tensor& residual, bool relu,
                      const Tensor& out, const Tensor& statistics);
void batch_norm_backward_stage(int stage, const Tensor& totals, const Tensor& x,
                               const Tensor& count, const Tensor& grad, const Tensor& out,
                               const Tensor& statistics, bool training, bool relu,
                               const Tensor& grad_x, const Tensor& grad_residual,
                               const Tensor& grad_gamma, const Tensor& grad_beta);

template <class Module>
void bind_norm(Module& module) {
  module.def("batch_norm", &batch_norm);
  module.def("batch_norm_backward", &batch_norm_backward);
  module.def("batch_norm_stage", &batch_norm_stage);
  module.def("batch_norm_backward_stage", &batch_norm_backward_stage);
}

}  // namespace mmsparse
