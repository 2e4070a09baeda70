#include "window/window.h"

#include "common/call.h"

namespace mmsparse {
namespace {

WindowJob read_window(const Call& call, const Tensor& features, const Tensor& table,
                      const Tensor& out) {
  const WindowJob job{features.dtype,
                      call.channels(features),
                      call.rows(features).capacity,
                      read_table(call, "table", table),
                      features.data,
                      out.data};
  call.expect("out", out, job.dtype, {job.table.rows, job.channels});
  return job;
}

}  // namespace

void sum_pool(const Tensor& features, const Tensor& table, const Tensor& scales, bool average,
              const Tensor& out, const Tensor& shares) {
  Call call("sparse_sum_pool", features);
  WindowJob job = read_window(call, features, table, out);
  call.expect_optional("scales", scales, accumulator_of(job.dtype), {job.sources});
  call.expect_optional("shares", shares, accumulator_of(job.dtype), {job.table.rows});
  job.scales = scales.data, job.average = average, job.shares = shares.data;
  MMS_RUN_SIMD(call, window_sums, job);
}

void channelwise_conv(const Tensor& features, const Tensor& table, const Tensor& weight,
                      bool mirrored, const Tensor& bias, const Tensor& out) {
  Call call("sparse_channelwise_conv", features);
  WindowJob job = read_window(call, features, table, out);
  call.expect("weight", weight, accumulator_of(job.dtype), {job.table.volume, job.channels});
  call.expect_optional("bias", bias, accumulator_of(job.dtype), {job.channels});
  job.weight = weight.data, job.bias = bias.data, job.mirrored = mirrored;
  MMS_RUN_SIMD(call, window_sums, job);
}

void pair_products(const Tensor& sources, const Tensor& rows, const Tensor& pairs,
                   const Tensor& starts, const Tensor& partials) {
  Call call("sparse_channelwise_conv backward", sources);
  const int channels = call.channels(sources);
  call.expect("rows", rows, sources.dtype, {kAny, channels});
  call.expect("partials", partials, accumulator_of(sources.dtype), {kAny, kAny, channels});
  const int64_t parts = partials.shape[0], volume = partials.shape[1];
  call.check(parts >= 1 && parts <= kMaxVolume && volume >= 1 && volume <= kMaxVolume,
             "there must be 1 to ", kMaxVolume, " parts and offsets");
  const PairProductJob job{sources.dtype,
                           channels,
                           int(volume),
                           int(parts),
                           call.rows(sources).capacity,
                           call.rows(rows).capacity,
                           read_pair_lists(call, pairs, starts, volume),
                           sources.data,
                           rows.data,
                           partials.data};
  if (channels) MMS_RUN_SIMD(call, pair_products, job);
}

}  // namespace mmsparse
