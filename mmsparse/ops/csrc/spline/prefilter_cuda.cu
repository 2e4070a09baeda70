#include "common/cuda.cuh"
#include "spline/prefilter.h"

namespace mmsparse::cuda {
namespace {

// A line that one thread walks, or that kLanes = 32 threads scan together.
template <class T, int kLanes>
struct Line {
  static constexpr int kAtOnce = kLanes == 1 ? 8 : 4;  // loads in flight
  const PrefilterJob& job;
  const T* source;
  T* out;
  int lane;

  __device__ __forceinline__ T read(bool from_source, int k) const {
    return from_source ? source[k * job.source_step] : out[k * job.out_step];
  }

  template <class Term>
  __device__ __forceinline__ void recur(int first, int step, T z, T start, Term term) const {
    if constexpr (kLanes > 1) __syncwarp();
    T carry = 0;
    for (int done = lane; done - lane < job.size; done += kAtOnce * kLanes) {
      T terms[kAtOnce];
      MMS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int k = done + i * kLanes;
        terms[i] = k == 0 ? start : k < job.size ? term(first + k * step) : 0;
      }
      MMS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        T sum = lane ? terms[i] : terms[i] + z * carry, power = z;
        MMS_UNROLL
        for (int distance = 1; distance < kLanes; distance *= 2, power *= power) {
          const T earlier = __shfl_up_sync(kAllLanes, sum, distance);
          if (lane >= distance) sum += power * earlier;
        }
        carry = kLanes > 1 ? __shfl_sync(kAllLanes, sum, kLanes - 1) : sum;
        const int k = done + i * kLanes;
        if (k < job.size) out[(first + k * step) * job.out_step] = sum;
      }
    }
    if constexpr (kLanes > 1) __syncwarp();
  }

  __device__ __forceinline__ void halve_ends() const {
    if (!lane) out[0] /= 2, out[(job.size - 1) * job.out_step] /= 2;
  }
};

template <class T, int kLanes>
__global__ void __launch_bounds__(kBlock) prefilter_kernel(const PrefilterJob job) {
  if (item_index() / kLanes >= job.lines) return;
  int64_t in_source, in_out;
  job.find_line(item_index() / kLanes, in_source, in_out);
  prefilter_line<T, T>(
      job, Line<T, kLanes>{job, static_cast<const T*>(job.source) + in_source,
                           static_cast<T*>(job.out) + in_out, int(threadIdx.x % kLanes)});
}

template <class T>
void launch_prefilter(const Context& context, const PrefilterJob& job) {
  // Neighbouring threads take neighbouring addresses, unless the lines are too few for that.
  const bool scans =
      job.size >= 32 && (job.lines < 32 * context.multiprocessors || job.out_step == 1);
  if (scans) return launch_items(context, prefilter_kernel<T, 32>, 32 * job.lines, job);
  launch_items(context, prefilter_kernel<T, 1>, job.lines, job);
}

}  // namespace

void prefilter_axis(const Context& context, const PrefilterJob& job) {
  (job.dtype == DType::Float64 ? launch_prefilter<double> : launch_prefilter<float>)(context, job);
}

}  // namespace mmsparse::cuda
