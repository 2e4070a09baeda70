#include "patches/patches.h"

#include <algorithm>
#include <climits>

#include "common/call.h"

namespace mmsparse {
namespace {

PatchJob read_job(Call& call, const Tensor& qkv, const Tensor& order, const Tensor& starts,
                  int64_t patch_size, double scale, const Tensor& out, const Tensor& log_sums) {
  const DType dtype = call.floating("qkv", qkv);
  call.expect("qkv", qkv, dtype, {kAny, 3, kAny, kAny});
  const int rows = call.rows(qkv).capacity;
  const int heads = call.at_most(qkv.shape[2], kMaxChannels, "heads");
  const int64_t width = qkv.shape[3];
  call.check(width == 16 || width == 32, "heads must be 16 or 32 wide, got ", width);
  call.check(patch_size >= 1, "patch_size must be at least 1, got ", patch_size);
  call.check(scale > 0, "scale must be positive, got ", scale);
  call.expect("order", order, integer_type_of(order.dtype), {rows});
  call.expect("starts", starts, DType::Int32, {kAny});
  call.check(starts.shape[0] >= 1, "starts must begin with a 0, but is empty");
  call.expect("out", out, dtype, {rows, heads, width});
  call.expect_optional("log_sums", log_sums, accumulator_of(dtype), {heads, rows});
  const Patches patches{order.as<int>(),
                        size_of(order.dtype) / 4,
                        starts.as<int>(),
                        call.at_most(starts.shape[0] - 1, INT_MAX / 4, "clouds"),
                        rows,
                        int(std::min<int64_t>(patch_size, std::max(rows, 1)))};
  call.at_most(int64_t(patches.count()) * heads * ceil_div(patches.size, 64), INT_MAX,
               "tiles of points");
  PatchJob job{dtype, heads, int(width), scale, patches, qkv.data, out.data, log_sums.data};
  if (!call.on_cuda())
    job.scratch = call.scratch(job.thread_scratch() * call.context().threads * size_of(dtype));
  return job;
}

}  // namespace

void patch_attention(const Tensor& qkv, const Tensor& order, const Tensor& starts,
                     int64_t patch_size, double scale, const Tensor& out, const Tensor& log_sums) {
  Call call("patch_attention", qkv);
  const PatchJob job = read_job(call, qkv, order, starts, patch_size, scale, out, log_sums);
  if (out.numel()) MMS_RUN_SIMD(call, attend_in_patches, job);
}

void patch_attention_backward(const Tensor& qkv, const Tensor& order, const Tensor& starts,
                              int64_t patch_size, double scale, const Tensor& out,
                              const Tensor& log_sums, const Tensor& grad, const Tensor& grad_qkv) {
  Call call("patch_attention backward", qkv);
  PatchJob job = read_job(call, qkv, order, starts, patch_size, scale, out, log_sums);
  const int rows = job.patches.rows;
  call.expect("log_sums", log_sums, accumulator_of(job.dtype), {job.heads, rows});
  call.expect("grad", grad, job.dtype, {rows, job.heads, job.width});
  call.expect("grad_qkv", grad_qkv, job.dtype, {rows, 3, job.heads, job.width});
  job.grad = grad.data, job.grad_qkv = grad_qkv.data;
  if (!out.numel()) return;
  if (call.on_cuda())
    job.scratch =
        call.scratch(MMS_IF_CUDA(call, cuda::backward_scratch_bytes(call.context(), job), 0));
  MMS_RUN_SIMD(call, attend_in_patches_backward, job);
}

}  // namespace mmsparse
