// The prefilter of a line: for each pole, a recursion forwards and one backwards.
#pragma once

#include "spline/bounds.h"

namespace mmsparse {

// A Line has halve_ends(); V read(from_source, k), where V is a number or a vector of several
// lines' numbers, and recur(first, step, z, start, term), which sets its cells from `first` on:
// the first to `start`, and each further cell k to term(k) + z times the one before.
template <class T, class V, class Line>
MMS_INLINE void prefilter_line(const PrefilterJob& job, const Line& line) {
  const int last = job.size - 1;
  for (int i = 0; i < job.pole_count; ++i) {
    const PrefilterJob::Pole& pole = job.poles[i];
    const T z = T(pole.z), gain = (1 - z) * (1 - z);
    // With its end rows halved, the matrix of dct1 is symmetric.
    const T end_gain = job.transposed && i == 0 ? 2 * gain : gain;
    const auto given = [&](int k) MMS_INLINED {
      return line.read(i == 0, k) * (k == 0 || k == last ? end_gain : gain);
    };
    const auto forwards = [&](int k) MMS_INLINED { return line.read(false, k); };
    const auto endless_sum = [&](int first, int step, auto term) MMS_INLINED {
      V sum = {};
      for (int k = pole.terms - 1; k >= 0; --k)
        sum = term(cell_of(first + k * step, job.size, job.bound).index) + z * sum;
      return sum * T(pole.repeats);
    };
    line.recur(0, 1, z, endless_sum(0, -1, given), given);
    const V end = job.bound == Bound::Dct1 ? (forwards(last) + z * forwards(last - 1)) / (1 - z * z)
                  : job.bound == Bound::Dct2 ? forwards(last) / (1 - z)
                                             : endless_sum(last, 1, forwards);
    line.recur(last, -1, z, end, forwards);
  }
  if (job.transposed) line.halve_ends();
}

}  // namespace mmsparse
