#include "bev_pool/bev_pool.h"
#include "common/cpu.h"

namespace mmsparse::MMS_ISA {
namespace {

template <class T>
MMS_INLINE T dot(const T* a, const T* b, int count) {
  T sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

}  // namespace

void depth_grad(const Context& context, const DepthGradJob& job) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    const T *features = static_cast<const T*>(job.features),
            *grad = static_cast<const T*>(job.grad);
    parallel_for(context, job.pixels, 64, [&](int64_t begin, int64_t end) {
      for (int64_t pixel = begin; pixel < end; ++pixel)
        for (int64_t point = pixel * job.bins; point < (pixel + 1) * job.bins; ++point) {
          const int64_t cell = job.cells[point];
          static_cast<T*>(job.out)[point] =
              in_range(int(cell), job.cell_count)
                  ? dot(features + pixel * job.channels, grad + cell * job.channels, job.channels)
                  : 0;
        }
    });
  });
}

}  // namespace mmsparse::MMS_ISA
