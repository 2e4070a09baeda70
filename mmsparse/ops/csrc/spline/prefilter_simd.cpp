// The lanes of a vector filter neighbouring lines.
#include "common/simd.h"
#include "spline/prefilter.h"

namespace mmsparse::MMS_ISA {
namespace {

template <class T, class V>
class Lines {
 public:
  static constexpr int kLanes = sizeof(V) / sizeof(T);

  Lines(const PrefilterJob& job, int64_t first) : job_(job) {
    for (int lane = 0; lane < kLanes; ++lane) {
      job.find_line(first + lane, source_.starts[lane], out_.starts[lane]);
      source_.adjacent &= source_.starts[lane] == source_.starts[0] + lane;
      out_.adjacent &= out_.starts[lane] == out_.starts[0] + lane;
    }
  }

  MMS_INLINE V read(bool from_source, int k) const {
    const Side& side = from_source ? source_ : out_;
    const T* cells = from_source ? static_cast<const T*>(job_.source) + k * job_.source_step
                                 : static_cast<const T*>(job_.out) + k * job_.out_step;
    V values = {};
    if (side.adjacent) {
      std::memcpy(&values, cells + side.starts[0], sizeof values);
    } else {
      MMS_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) values[lane] = cells[side.starts[lane]];
    }
    return values;
  }

  template <class Term>
  MMS_INLINE void recur(int first, int step, T z, V sum, Term term) const {
    write(first, sum);
    for (int k = first + step; in_range(k, job_.size); k += step) write(k, sum = term(k) + z * sum);
  }

  void halve_ends() const {
    for (const int k : {0, job_.size - 1}) write(k, read(false, k) / 2);
  }

 private:
  struct Side {
    int64_t starts[kLanes];
    bool adjacent = true;
  };

  MMS_INLINE void write(int k, V values) const {
    T* cells = static_cast<T*>(job_.out) + k * job_.out_step;
    if (out_.adjacent) return void(std::memcpy(cells + out_.starts[0], &values, sizeof values));
    MMS_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) cells[out_.starts[lane]] = values[lane];
  }

  const PrefilterJob job_;
  Side source_, out_;
};

template <class T>
void filter_lines(const PrefilterJob& job, int64_t line, int64_t end) {
  using Many = typename Simd<T>::Vector;
  using One = typename Simd<T, 1>::Vector;
  for (; line + Simd<T>::kLanes <= end; line += Simd<T>::kLanes)
    prefilter_line<T, Many>(job, Lines<T, Many>(job, line));
  for (; line < end; ++line) prefilter_line<T, One>(job, Lines<T, One>(job, line));
}

}  // namespace

void prefilter_axis(const Context& context, const PrefilterJob& job) {
  const int64_t grain = round_up(ceil_div(1 << 15, job.size), 16);
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    parallel_for(context, job.lines, grain, [&](int64_t begin, int64_t end) {
      filter_lines<decltype(zero)>(job, begin, end);
    });
  });
}

}  // namespace mmsparse::MMS_ISA
