// What cuBLAS lacks for linear layers on many rows. CUDA alone, and 16-bit types alone but for
// the column sums.
#pragma once

#include "common/affine.h"
#include "common/context.h"

namespace mmsparse {

struct LinearShape {
  DType dtype;
  Rows rows;
  int inputs, outputs;  // multiples of 8
};

// grad_weight = grad.T @ x and grad_bias = grad.sum(0), over the rows in use.
struct LinearGradJob : LinearShape {
  const void *x, *grad;
  ChannelVector grad_weight, grad_bias;
  int parts;
  float* partials;  // (parts, outputs * inputs + outputs)
};

// hidden = gelu(x @ weight.T + bias). With `grad`, the gradient of the MLP's result, also
// grad_before = (grad @ next_weight.T) * gelu'(x @ weight.T + bias).
struct HiddenJob : LinearShape {
  const void *x, *weight;
  ChannelVector bias;
  void* hidden;
  const void *grad, *next_weight;
  void* grad_before;
};

// The gradient of any other layer's bias.
struct ColumnSumJob {
  DType dtype;
  Rows rows;
  int channels;
  const void* x;
  ChannelVector sums;
  int parts;
  void* partials;  // (parts, channels), of the accumulator type
};

namespace cuda {
constexpr int kWgmmaGradOutputs = 256, kWgmmaGradInputs = 128;  // a block's tile of the weight

bool has_linear_kernels(DType dtype);
int linear_grad_parts(const Context&, const LinearShape& shape);
void linear_grads(const Context&, const LinearGradJob& job);
void linear_partials_wgmma(const Context&, const LinearGradJob& job, int tiles);
void gelu_hidden(const Context&, const HiddenJob& job);
void column_sums(const Context&, const ColumnSumJob& job);
}  // namespace cuda

// Whether the kernels run on the device of `x`, in its type.
bool has_linear_kernels(const Tensor& x);
void linear_grads(const Tensor& x, const Tensor& grad, const Tensor& count,
                  const Tensor& grad_weight, const Tensor& grad_bias);
// `next_weight` is the second layer's weight, transposed to the shape of the first's.
void gelu_hidden(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& count,
                 const Tensor& hidden, const Tensor& grad, const Tensor& next_weight,
                 const Tensor& grad_before);
void column_sums(const Tensor& x, const Tensor& count, const Tensor& sums);

template <class Module>
void bind_linear(Module& module) {
  module.def("has_linear_kernels", &has_linear_kernels);
  module.def("linear_grads", &linear_grads);
  module.def("gelu_hidden", &gelu_hidden);
  module.def("column_sums", &column_sums);
}

}  // namespace mmsparse
