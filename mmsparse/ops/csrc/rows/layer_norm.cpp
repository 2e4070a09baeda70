#include "rows/layer_norm.h"

#include <algorithm>

#include "common/call.h"

namespace mmsparse {
namespace {

ResidualShape read_shape(const Call& call, const Tensor& x, const Tensor& count, double drop_rate,
                         const Tensor& seed) {
  const DType dtype = call.floating("x", x);
  call.expect("x", x, dtype, {kAny, kAny});
  call.check(x.shape[1] >= 1 && x.shape[1] <= kMaxLayerNormChannels, "x needs 1 to ",
             kMaxLayerNormChannels, " channels, got ", x.shape[1]);
  call.check(drop_rate >= 0 && drop_rate < 1, "drop_rate must be at least 0 and below 1, got ",
             drop_rate);
  if (drop_rate) call.expect("seed", seed, DType::Int32, {1});
  ResidualShape shape{dtype, call.rows(x, count), int(x.shape[1])};
  shape.drop = {drop_rate ? seed.as<int>() : nullptr, uint32_t(drop_rate * 4294967296.0),
                1 / (1 - drop_rate)};
  return shape;
}

void expect_rows(const Call& call, const ResidualShape& shape, const char* name,
                 const Tensor& tensor, bool needed) {
  if (needed || tensor)
    call.expect(name, tensor, shape.dtype, {shape.rows.capacity, shape.channels});
}

}  // namespace

void add_layer_norm(const Tensor& x, const Tensor& branch, const Tensor& count, double drop_rate,
                    const Tensor& seed, double eps, const Tensor& weight, const Tensor& bias,
                    double branch_eps, const Tensor& branch_weight, const Tensor& branch_bias,
                    const Tensor& total, const Tensor& normed) {
  Call call("add_layer_norm", x);
  ResidualShape shape = read_shape(call, x, count, drop_rate, seed);
  const auto vector = [&](const char* name, const Tensor& tensor) {
    return call.channel_vector(name, tensor, shape.channels);
  };
  shape.norm = {eps >= 0, eps, vector("weight", weight), vector("bias", bias)};
  shape.branch_norm = {branch_eps >= 0, branch_eps, vector("branch_norm's weight", branch_weight),
                       vector("branch_norm's bias", branch_bias)};
  expect_rows(call, shape, "branch", branch, shape.branch_norm.present);
  expect_rows(call, shape, "total", total, true);
  expect_rows(call, shape, "normed", normed, shape.norm.present);
  const ResidualJob job{shape, x.data, branch.data, call.to_fill(total), call.to_fill(normed)};
  MMS_RUN_SIMD(call, add_layer_norm, job);
}

void add_layer_norm_backward(const Tensor& grad_x, const Tensor& branch, const Tensor& count,
                             double drop_rate, const Tensor& seed, double eps, const Tensor& weight,
                             double branch_eps, const Tensor& branch_weight, const Tensor& total,
                             const Tensor& grad_total, const Tensor& grad_normed,
                             const Tensor& grad_branch, const Tensor& grad_weight,
                             const Tensor& grad_bias, const Tensor& grad_branch_weight,
                             const Tensor& grad_branch_bias) {
  constexpr int64_t kLeastPartValues = 1 << 14;
  Call call("add_layer_norm backward", grad_x);
  ResidualShape shape = read_shape(call, grad_x, count, drop_rate, seed);
  const auto vector = [&](const char* name, const Tensor& tensor) {
    return call.channel_vector(name, tensor, shape.channels);
  };
  shape.norm = {eps >= 0, eps, vector("weight", weight)};
  shape.branch_norm = {branch_eps >= 0, branch_eps, vector("branch_norm's weight", branch_weight)};
  expect_rows(call, shape, "branch", branch, shape.branch_norm.present);
  expect_rows(call, shape, "total", total, shape.norm.present);
  expect_rows(call, shape, "grad_total", grad_total, false);
  expect_rows(call, shape, "grad_normed", grad_normed, shape.norm.present);
  expect_rows(call, shape, "grad_branch", grad_branch, shape.branch_norm.present);
  ResidualGradJob job{shape,
                      branch.data,
                      total.data,
                      grad_total.data,
                      grad_normed.data,
                      call.to_fill(grad_x),
                      call.to_fill(grad_branch),
                      {vector("grad_weight", grad_weight), vector("grad_bias", grad_bias),
                       vector("grad_branch_weight", grad_branch_weight),
                       vector("grad_branch_bias", grad_branch_bias)}};
  job.parts = call.on_cuda()
                  ? 2 * call.context().multiprocessors
                  : int(std::min<int64_t>(256, ceil_div(grad_x.numel(), kLeastPartValues)));
  job.partials = call.scratch(int64_t(job.parts) * kNormParameters * shape.channels *
                              size_of(accumulator_of(shape.dtype)));
  MMS_RUN_SIMD(call, add_layer_norm_backward, job);
}

}  // namespace mmsparse
