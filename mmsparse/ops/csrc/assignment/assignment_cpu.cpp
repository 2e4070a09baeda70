#include "assignment/assignment.h"
#include "common/cpu.h"

namespace mmsparse::cpu {
namespace {

struct OneThread {
  static constexpr int member = 0, size = 1;

  void sync() const {}
  double greatest(double value) const { return value; }
  NearestPlace nearest(const NearestPlace& own) const { return own; }
};

}  // namespace

void linear_assignment(const Context& context, const AssignmentJob& job) {
  parallel_for(context, job.samples, 1,
               [&](int64_t sample, int64_t) { job.solve(sample, OneThread{}); });
}

}  // namespace mmsparse::cpu
