// A residual step and the layer norm after it, in one pass over (rows, channels):
// total = x + drop(branch_norm(branch)), and normed = norm(total).
#pragma once

#include "common/affine.h"
#include "common/context.h"

namespace mmsparse {

constexpr int kMaxLayerNormChannels = 4096;  // a block of threads holds a row in its registers

struct LayerNorm {
  bool present;
  double eps;
  ChannelVector weight, bias;
};

// Whether a row is dropped depends on the seed and the row's number alone. So spare rows change no
// draw, and the backward pass needs no mask.
struct RowDrop {
  const int* seed;  // null keeps every row
  uint32_t threshold;
  double kept_scale;
};

template <class T>
struct RowScales {
  uint32_t seed, threshold;
  T kept_scale;

  MMS_INLINE explicit RowScales(const RowDrop& drop)
      : seed(drop.seed ? *drop.seed : 0),
        threshold(drop.threshold),
        kept_scale(T(drop.kept_scale)) {}

  MMS_INLINE T operator[](int row) const {
    uint32_t bits = uint32_t(row) * 0x9e3779b9u + seed;
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return (bits ^ bits >> 16) < threshold ? T(0) : kept_scale;
  }
};

// Both directions write zeros to spare rows, and read none.
struct ResidualShape {
  DType dtype;
  Rows rows;
  int channels;
  LayerNorm branch_norm, norm;
  RowDrop drop;
};

struct ResidualJob : ResidualShape {
  const void *x, *branch;
  void *total, *normed;
};

enum NormParameter { kWeight, kBias, kBranchWeight, kBranchBias, kNormParameters };

// The statistics are computed again, which costs less than reading them where rows are narrow.
struct ResidualGradJob : ResidualShape {
  const void *branch, *total, *grad_total, *grad_normed;
  void *grad_x, *grad_branch;
  ChannelVector grad_parameters[kNormParameters];
  int parts;       // the parameters' gradients are summed in at most this many parts
  void* partials;  // (parts, kNormParameters, channels), of the accumulator type
};

// clang-format off
MMS_SIMD_LAUNCHERS(
    void add_layer_norm(const Context&, const ResidualJob& job);
    void add_layer_norm_backward(const Context&, const ResidualGradJob& job);)
// clang-format on

// A norm is left out by giving it a negative eps.
void add_layer_norm(const Tensor& x, const Tensor& branch, const Tensor& count, double drop_rate,
                    const Tensor& seed, double eps, const Tensor& weight, const Tensor& bias,
                    double branch_eps, const Tensor& branch_weight, const Tensor& branch_bias,
                    const Tensor& total, const Tensor& normed);
void add_layer_norm_backward(const Tensor& grad_x, const Tensor& branch, const Tensor& count,
                             double drop_rate, const Tensor& seed, double eps, const Tensor& weight,
                             double branch_eps, const Tensor& branch_weight, const Tensor& total,
                             const Tensor& grad_total, const Tensor& grad_normed,
                             const Tensor& grad_branch, const Tensor& grad_weight,
                             const Tensor& grad_bias, const Tensor& grad_branch_weight,
                             const Tensor& grad_branch_bias);

template <class Module>
void bind_layer_norm(Module& module) {
  module.def("add_layer_norm", &add_layer_norm);
  module.def("add_layer_norm_backward", &add_layer_norm_backward);
}

}  // namespace mmsparse
