#include "pool/pool.h"

#include "common/call.h"

namespace mmsparse {

void max_pool(const Tensor& features, const Tensor& table, const Tensor& out,
              const Tensor& winners) {
  Call call("sparse_max_pool", features);
  const MaxPoolJob job{features.dtype,
                       call.channels(features),
                       call.rows(features).capacity,
                       read_table(call, "table", table),
                       features.data,
                       out.data,
                       winners.as<int>()};
  call.expect("out", out, job.dtype, {job.table.rows, job.channels});
  call.expect_optional("winners", winners, DType::Int32, {job.table.rows, job.channels});
  MMS_RUN_SIMD(call, max_pool, job);
}

void max_pool_backward(const Tensor& features, const Tensor& out, const Tensor& winners,
                       const Tensor& grad, const Tensor& transposed, const Tensor& grad_features) {
  Call call("sparse_max_pool backward", grad);
  const MaxPoolGradJob job{grad.dtype,
                           call.channels(grad),
                           call.rows(grad).capacity,
                           read_table(call, "transposed", transposed),
                           winners ? nullptr : features.data,
                           out.data,
                           grad.data,
                           winners.as<int>(),
                           grad_features.data};
  call.expect("grad_features", grad_features, job.dtype, {job.transposed.rows, job.channels});
  if (winners) {
    call.expect("winners", winners, DType::Int32, {job.outputs, job.channels});
  } else {
    call.expect("features", features, job.dtype, {job.transposed.rows, job.channels});
    call.expect("out", out, job.dtype, {job.outputs, job.channels});
  }
  MMS_RUN_SIMD(call, max_pool_backward, job);
}

}  // namespace mmsparse
