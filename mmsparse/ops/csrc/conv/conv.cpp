#include "conv/conv.h"

#include "common/call.h"
#include "common/heap.h"

namespace mmsparse {
namespace {

constexpr int64_t kMaxWeightSize = int64_t(1) << 28;

Matrix read_matrix(const Call& call, const char* name, const Tensor& matrix, DType dtype,
                   int64_t rows, int64_t channels) {
  call.expect(name, matrix, dtype, {rows, channels});
  return {matrix.data, call.rows(matrix).capacity, int(channels)};
}

// Kernel axes, however many, lie between the first axis and the last.
Weight read_weight(const Call& call, const Tensor& weight) {
  call.check(weight.ndim >= 3, "weight must have shape (out_channels, *kernel_size, in_channels)");
  const int64_t outputs = weight.shape[0], inputs = weight.shape[weight.ndim - 1];
  call.check(outputs >= 1 && outputs <= kMaxChannels && inputs >= 1 && inputs <= kMaxChannels,
             "channel counts must be 1 to ", kMaxChannels, ", got ", inputs, " and ", outputs);
  const int64_t volume = weight.numel() / outputs / inputs;
  call.check(volume >= 1 && round_up(outputs, 8) * volume * round_up(inputs, 8) <= kMaxWeightSize,
             "weight must have 1 to ", kMaxWeightSize, " elements");
  call.kernel_volume(volume);
  call.expect_contiguous("weight", weight, call.floating("weight", weight));
  return {weight.data, weight.dtype, int(outputs), int(volume), int(inputs)};
}

char* workspace(Call& call, int64_t bytes) { return bytes ? call.scratch(bytes) : nullptr; }

}  // namespace

#define MMS_WORKSPACE(call, bytes, job)                               \
  workspace(call, MMS_IF_CUDA(call, cuda::bytes(call.context(), job), \
                              MMS_PICK_SIMD(call.context().isa, bytes)(call.context(), job)))

void conv(const Tensor& features, const Tensor& weight, int use, const Tensor& table,
          const Tensor& order, const Tensor& tiles, const Tensor& count, bool tf32,
          const Tensor& out, const Tensor& bias, const Tensor& gamma, const Tensor& beta,
          const Tensor& mean, const Tensor& variance, double eps, const Tensor& residual,
          bool relu) {
  Call call("sparse_conv", features);
  call.check(use >= 0 && use <= int(WeightUse::Mirrored), "unknown use of the weight");
  ConvJob job{call.floating("features", features), tf32};
  job.weight = read_weight(call, weight);
  job.use = WeightUse(use);
  job.table = read_table(call, "table", table);
  call.check(job.weight.volume == job.table.volume, "the weight has ", job.weight.volume,
             " kernel offsets, but the map has ", job.table.volume);
  const bool plain = job.use == WeightUse::Plain;
  const int inputs = plain ? job.weight.inputs : job.weight.outputs;
  const int outputs = plain ? job.weight.outputs : job.weight.inputs;
  job.features = read_matrix(call, "features", features, job.dtype, kAny, inputs);
  job.out = read_matrix(call, "out", out, job.dtype, job.table.rows, outputs);
  job.rows = call.rows(table, count);
  call.expect_optional("order", order, DType::Int32, {job.table.rows});
  job.order = order.as<int>();
  call.check(order || !tiles, "tiles need the order that they were listed in");
  if (tiles) job.tiles = read_tile_lists(call, tiles, job.table);
  job.affine = {call.channel_vector("bias", bias, outputs),
                call.channel_vector("the norm's weight", gamma, outputs),
                call.channel_vector("the norm's bias", beta, outputs),
                call.channel_vector("running_mean", mean, outputs),
                call.channel_vector("running_var", variance, outputs),
                eps};
  call.expect_optional("residual", residual, job.dtype, {job.table.rows, outputs});
  job.residual = residual.data;
  job.relu = relu;
  if (!job.table.rows) return;
  if (!call.on_cuda()) keep_freed_memory();
  call.to_fill(out);
  char* scratch = MMS_WORKSPACE(call, conv_workspace_bytes, job);
  MMS_RUN_SIMD(call, conv, job, scratch);
}

void cast_weight(const Tensor& weight, bool mirrored, const Tensor& plain, const Tensor& back) {
  Call call("sparse_conv", weight);
  call.check(call.on_cuda(), "only CUDA kernels cast their weights");
  const Weight from = read_weight(call, weight);
  const Weight to{back.data, call.floating("back", back), from.inputs, from.volume, from.outputs};
  call.expect("plain", plain, to.dtype, {from.outputs, from.volume, from.inputs});
  call.expect("back", back, to.dtype, {to.outputs, to.volume, to.inputs});
  call.check((from.inputs | from.outputs) % 8 == 0 &&
                 (uintptr_t(plain.data) | uintptr_t(back.data)) % 16 == 0,
             "cast weights need multiples of 8 channels, aligned to 16 bytes");
  MMS_RUN_CUDA(call, transpose_weight, from, mirrored, to, plain.data);
}

int64_t tile_list_words(const Tensor& features, const Tensor& table) {
  const Call call("sparse_conv", features);
  const Table cells = read_table(call, "table", table);
  const bool read = call.context().wgmma && size_of(call.floating("features", features)) == 2;
  return read && cells.volume <= kMostListedOffsets ? TileLists::words(cells) : 0;
}

void conv_weight_grad(const Tensor& features, const Tensor& grad, const Tensor& pairs,
                      const Tensor& starts, bool swapped, bool tf32, const Tensor& out) {
  Call call("sparse_conv backward", features);
  WeightGradJob job{call.floating("features", features), tf32};
  job.result = read_weight(call, out);
  job.features = read_matrix(call, "features", features, job.dtype, kAny, job.result.inputs);
  job.grad = read_matrix(call, "grad", grad, job.dtype, kAny, job.result.outputs);
  job.lists = read_pair_lists(call, pairs, starts, job.result.volume);
  job.swapped = swapped;
  char* scratch = MMS_WORKSPACE(call, weight_grad_workspace_bytes, job);
  MMS_RUN_SIMD(call, weight_grad, job, scratch);
}

}  // namespace mmsparse
