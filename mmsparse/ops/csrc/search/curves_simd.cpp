#include <algorithm>

#include "common/simd.h"
#include "search/curves.h"

namespace mmsparse::MMS_ISA {

void curve_codes(const Context& context, const CurveJob& job) {
  constexpr int kLanes = Simd<uint32_t>::kLanes, kRowGrain = 8192;
  parallel_for(context, job.rows, kRowGrain, [=](int begin, int end) {
    for (int first = begin; first < end; first += kLanes) {
      Simd<uint32_t>::Vector axes[3] = {};
      for (int axis = 0; axis < 3; ++axis)
        for (int lane = 0; lane < kLanes; ++lane)
          axes[axis][lane] = curve_coordinate(job, std::min(first + lane, end - 1), axis);
      if (job.hilbert) untwist(axes, job.depth);
      uint64_t codes[kLanes];
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        const uint64_t code = interleave(axes[0][lane], axes[1][lane], axes[2][lane]);
        codes[lane] = job.hilbert ? from_gray_code(code) : code;
      }
      std::copy_n(codes, std::min(kLanes, end - first), job.codes + first);
    }
  });
}

}  // namespace mmsparse::MMS_ISA
