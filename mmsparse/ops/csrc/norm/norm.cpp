#include "norm/norm.h"

#include <algorithm>
#include <climits>

#include "common/call.h"

namespace mmsparse {
namespace {

// The sums take one wave of blocks, or none are needed.
NormShape read_shape(Call& call, int stage, const Tensor& totals, const Tensor& x,
                     const Tensor& count, const Tensor& statistics, bool training, bool relu,
                     bool sums) {
  constexpr int64_t kLeastPartValues = 1 << 14;
  const DType dtype = call.floating("x", x);
  call.expect("x", x, dtype, {kAny, kAny});
  call.check(x.shape[1] >= 1 && x.shape[1] <= kMaxChannels, "x needs 1 to ", kMaxChannels,
             " channels");
  NormShape shape{dtype, call.rows(x, count), int(x.shape[1]), training, relu, statistics.data};
  call.expect("statistics", statistics, accumulator_of(dtype), {kStatistics, shape.channels});
  call.check(stage >= 0 && stage <= int(Stage::Apply), "unknown stage");
  shape.stage = Stage(stage), shape.totals = totals.as<double>();
  if (shape.stage != Stage::Whole)
    call.expect("totals", totals, DType::Float64, {2 * x.shape[1] + 1});
  if (!sums) return shape;
  const int most = call.on_cuda() ? call.context().multiprocessors : 256;
  if (shape.stage != Stage::Apply)
    shape.parts = int(std::min<int64_t>({most, x.shape[0], ceil_div(x.numel(), kLeastPartValues)}));
  shape.partials =
      call.scratch((shape.parts + 1) * 2 * x.shape[1] * size_of(accumulator_of(dtype)));
  return shape;
}

// CUDA kernels also take some columns of a wider matrix, as the gradient of a concatenation is.
int read_pitch(const Call& call, const Tensor& grad, const Tensor& x) {
  call.expect_strided("grad", grad, x.dtype);
  if (call.on_cuda() && grad.ndim == 2 && grad.shape[0] == x.shape[0] &&
      grad.shape[1] == x.shape[1] && (x.shape[1] == 1 || grad.strides[1] == 1) &&
      grad.strides[0] >= 0 && grad.strides[0] <= INT_MAX)
    return int(grad.strides[0]);
  call.expect("grad", grad, x.dtype, {x.shape[0], x.shape[1]});
  return int(x.shape[1]);
}

}  // namespace

void batch_norm_stage(int stage, const Tensor& totals, const Tensor& x, const Tensor& count,
                      const Tensor& gamma, const Tensor& beta, const Tensor& running_mean,
                      const Tensor& running_var, const Tensor& batches_tracked, bool training,
                      double momentum, double eps, const Tensor& residual, bool relu,
                      const Tensor& out, const Tensor& statistics) {
  Call call("batch_norm_act", x);
  const NormShape shape =
      read_shape(call, stage, totals, x, count, statistics, training, relu, training);
  call.expect("out", out, shape.dtype, {x.shape[0], shape.channels});
  call.expect_optional("residual", residual, shape.dtype, {x.shape[0], shape.channels});
  call.expect_optional("num_batches_tracked", batches_tracked, DType::Int64, {});
  call.check(training || (running_mean && running_var),
             "running statistics are needed outside training");
  const NormJob job{shape,
                    x.data,
                    residual.data,
                    out.data,
                    call.channel_vector("weight", gamma, shape.channels),
                    call.channel_vector("bias", beta, shape.channels),
                    call.channel_vector("running_mean", running_mean, shape.channels),
                    call.channel_vector("running_var", running_var, shape.channels),
                    batches_tracked.as<int64_t>(),
                    momentum,
                    eps};
  MMS_RUN_SIMD(call, batch_norm, job);
}

void batch_norm_backward_stage(int stage, const Tensor& totals, const Tensor& x,
                               const Tensor& count, const Tensor& grad, const Tensor& out,
                               const Tensor& statistics, bool training, bool relu,
                               const Tensor& grad_x, const Tensor& grad_residual,
                               const Tensor& grad_gamma, const Tensor& grad_beta) {
  Call call("batch_norm_act backward", x);
  const NormShape shape =
      read_shape(call, stage, totals, x, count, statistics, training, relu, true);
  const int grad_pitch = read_pitch(call, grad, x);
  call.expect("grad_x", grad_x, shape.dtype, {x.shape[0], shape.channels});
  call.expect_optional("out", out, shape.dtype, {x.shape[0], shape.channels});
  call.expect_optional("grad_residual", grad_residual, shape.dtype, {x.shape[0], shape.channels});
  call.check(bool(out) == bool(grad_residual) && (relu || !out),
             "out and grad_residual go together, after a ReLU");
  const NormGradJob job{shape,
                        x.data,
                        grad.data,
                        out.data,
                        grad_x.data,
                        grad_residual.data,
                        call.channel_vector("grad_weight", grad_gamma, shape.channels),
                        call.channel_vector("grad_bias", grad_beta, shape.channels),
                        grad_pitch};
  MMS_RUN_SIMD(call, batch_norm_backward, job);
}

void batch_norm(const Tensor& x, const Tensor& count, const Tensor& gamma, const Tensor& beta,
                const Tensor& running_mean, const Tensor& running_var,
                const Tensor& batches_tracked, bool training, double momentum, double eps,
                const Tensor& residual, bool relu, const Tensor& out, const Tensor& statistics) {
  batch_norm_stage(int(Stage::Whole), {}, x, count, gamma, beta, running_mean, running_var,
                   batches_tracked, training, momentum, eps, residual, relu, out, statistics);
}

void batch_norm_backward(const Tensor& x, const Tensor& count, const Tensor& grad,
                         const Tensor& out, const Tensor& statistics, bool training, bool relu,
                         const Tensor& grad_x, const Tensor& grad_residual,
                         const Tensor& grad_gamma, const Tensor& grad_beta) {
  batch_norm_backward_stage(int(Stage::Whole), {}, x, count, grad, out, statistics, training, relu,
                            grad_x, grad_residual, grad_gamma, grad_beta);
}

}  // namespace mmsparse
