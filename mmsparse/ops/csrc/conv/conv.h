// Sparse convolution: out[row] = sum over k of weight[:, k] @ features[table[row, k]].
#pragma once

#include "common/affine.h"
#include "maps/maps.h"

namespace mmsparse {

// A row-major (rows, channels) matrix.
struct Matrix {
  void* data;
  int rows, channels;
};

// (outputs, volume, inputs), of any floating type.
struct Weight {
  void* data;
  DType dtype;
  int outputs, volume, inputs;
};

// The input gradient is a convolution with each offset's matrix transposed. On a table that is
// its own transpose, the offsets are also reversed.
enum class WeightUse { Plain, Transposed, Mirrored };

struct ConvJob {
  DType dtype;
  bool tf32;
  Matrix features, out;
  Weight weight;
  WeightUse use;
  Table table;
  Rows rows;
  const int* order;  // optional: the order that CUDA tiles take rows in
  TileLists tiles;   // optional: the table again, in that order
  // The epilogue: relu(affine(sum) + residual).
  Affine affine;
  const void* residual;
  bool relu;
};

struct WeightGradJob {
  DType dtype;
  bool tf32;
  Matrix features, grad;
  PairLists lists;
  bool swapped;  // pairs hold (row, source): the lists are those of the transposed table
  Weight result;
};

// `workspace` has as many bytes as the function beside the launcher says.
// clang-format off
MMS_SIMD_LAUNCHERS(
    int64_t conv_workspace_bytes(const Context&, const ConvJob& job);
    void conv(const Context&, const ConvJob& job, char* workspace);
    int64_t weight_grad_workspace_bytes(const Context&, const WeightGradJob& job);
    void weight_grad(const Context&, const WeightGradJob& job, char* workspace);)
// clang-format on
namespace cuda {
// `to` has rows of whole, aligned 16-byte segments, and so does `plain` if it is given.
void transpose_weight(const Context&, const Weight& from, bool mirrored, const Weight& to,
                      void* plain);
}  // namespace cuda

void conv(const Tensor& features, const Tensor& weight, int use, const Tensor& table,
          const Tensor& order, const Tensor& tiles, const Tensor& count, bool tf32,
          const Tensor& out, const Tensor& bias, const Tensor& gamma, const Tensor& beta,
          const Tensor& mean, const Tensor& variance, double eps, const Tensor& residual,
          bool relu);
// Casts a weight, and gives that of the input gradient's plain convolution in the same pass.
void cast_weight(const Tensor& weight, bool mirrored, const Tensor& plain, const Tensor& back);
// The size of the tile lists of `table`, or 0 if no kernel for `features` would read them.
int64_t tile_list_words(const Tensor& features, const Tensor& table);
void conv_weight_grad(const Tensor& features, const Tensor& grad, const Tensor& pairs,
                      const Tensor& starts, bool swapped, bool tf32, const Tensor& out);

template <class Module>
void bind_conv(Module& module) {
  module.def("conv", &conv);
  module.def("cast_weight", &cast_weight);
  module.def("tile_list_words", &tile_list_words);
  module.def("conv_weight_grad", &conv_weight_grad);
}

}  // namespace mmsparse
