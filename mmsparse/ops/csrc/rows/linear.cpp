#include "rows/linear.h"

#include <algorithm>

#include "common/call.h"

namespace mmsparse {
namespace {

constexpr int kMostFeatures = 1 << 15;

bool runs(const Call& call, DType dtype) {
  return MMS_IF_CUDA(call, cuda::has_linear_kernels(dtype), false);
}

void expect_matrix(const Call& call, const char* name, const Tensor& tensor, DType dtype,
                   int64_t rows, int64_t columns) {
  call.expect(name, tensor, dtype, {rows, columns});
  call.check(uintptr_t(tensor.data) % 16 == 0, name, " must be aligned to 16 bytes");
  call.check(tensor.shape[1] % 8 == 0 && tensor.shape[1] && tensor.shape[1] <= kMostFeatures,
             "the width of ", name, " must be a multiple of 8, up to ", kMostFeatures);
}

LinearShape read_shape(const Call& call, const Tensor& x, const char* name, const Tensor& out,
                       const Tensor& count) {
  if (!runs(call, x.dtype))
    fail<TypeError>("the linear kernels need a 16-bit type that the GPU has tensor cores for");
  expect_matrix(call, "x", x, x.dtype, kAny, kAny);
  expect_matrix(call, name, out, x.dtype, x.shape[0], kAny);
  return {x.dtype, call.rows(x, count), int(x.shape[1]), int(out.shape[1])};
}

}  // namespace

bool has_linear_kernels(const Tensor& x) { return runs(Call("linear", x), x.dtype); }

void linear_grads(const Tensor& x, const Tensor& grad, const Tensor& count,
                  const Tensor& grad_weight, const Tensor& grad_bias) {
  Call call("linear backward", x);
  const LinearShape shape = read_shape(call, x, "grad", grad, count);
  call.expect("grad_weight", grad_weight, call.floating("grad_weight", grad_weight),
              {shape.outputs, shape.inputs});
  LinearGradJob job{shape,
                    x.data,
                    grad.data,
                    {grad_weight.data, grad_weight.dtype},
                    call.channel_vector("grad_bias", grad_bias, shape.outputs),
                    MMS_IF_CUDA(call, cuda::linear_grad_parts(call.context(), shape), 0)};
  job.partials = call.scratch<float>(int64_t(job.parts) * shape.outputs * (shape.inputs + 1));
  MMS_RUN_CUDA(call, linear_grads, job);
}

void gelu_hidden(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& count,
                 const Tensor& hidden, const Tensor& grad, const Tensor& next_weight,
                 const Tensor& grad_before) {
  Call call("gelu_mlp", x);
  const LinearShape shape = read_shape(call, x, "hidden", hidden, count);
  expect_matrix(call, "weight", weight, shape.dtype, shape.outputs, shape.inputs);
  if (grad) {
    expect_matrix(call, "grad", grad, shape.dtype, x.shape[0], shape.inputs);
    expect_matrix(call, "next_weight", next_weight, shape.dtype, shape.outputs, shape.inputs);
    expect_matrix(call, "grad_before", grad_before, shape.dtype, x.shape[0], shape.outputs);
  }
  const HiddenJob job{
      shape,       x.data,    weight.data,      call.channel_vector("bias", bias, shape.outputs),
      hidden.data, grad.data, next_weight.data, grad_before.data};
  MMS_RUN_CUDA(call, gelu_hidden, job);
}

void column_sums(const Tensor& x, const Tensor& count, const Tensor& sums) {
  constexpr int64_t kLeastPartValues = 1 << 14;
  Call call("column_sums", x);
  call.check(call.on_cuda(), "x must be on a GPU");
  const int channels = call.channels(x);
  call.expect("sums", sums, accumulator_of(x.dtype), {channels});
  ColumnSumJob job{x.dtype, call.rows(x, count), channels, x.data, {sums.data, sums.dtype}};
  job.parts = int(std::min<int64_t>(
      {3 * call.context().multiprocessors, x.shape[0], ceil_div(x.numel(), kLeastPartValues)}));
  job.partials = call.scratch(int64_t(job.parts) * channels * size_of(sums.dtype));
  MMS_RUN_CUDA(call, column_sums, job);
}

}  // namespace mmsparse
