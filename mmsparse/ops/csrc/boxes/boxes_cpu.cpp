#include <algorithm>

#include "boxes/boxes.h"
#include "common/cpu.h"

namespace mmsparse::cpu {
namespace {

constexpr int kBoxGrain = 1024;
constexpr int kPairGrain = 1 << 14;

bool suppressed(const NmsJob& job, int group, const Candidate* kept, int count,
                const Candidate& candidate) {
  for (int i = 0; i < count; ++i)
    if (job.suppresses(group, kept[i], candidate)) return true;
  return false;
}

// Kept candidates move to the front. Each round is first tested, in parallel, against those that
// earlier rounds kept, which leaves only the pairs within a round to one thread.
void suppress_group(const Context& context, const NmsJob& job, int group, NmsJob::Ranked* ranked) {
  constexpr int kRound = 256;
  int live = 0;
  for (int index = 0; index < job.count; ++index) {
    const double score = job.scores[job.score_at(group, index)];
    if (job.passes(score)) ranked[live++] = {score, index};
  }
  std::sort(ranked, ranked + live, [](const auto& a, const auto& b) {
    return NmsJob::precedes(a.score, a.index, b.score, b.index);
  });
  Candidate* candidates = job.candidates + int64_t(group) * job.count;
  int kept = 0;
  for (int start = 0; start < live; start += kRound) {
    const int size = std::min(kRound, live - start), earlier = kept;
    parallel_for(context, size, earlier < 64 ? kRound : 16, [&](int begin, int end) {
      for (int i = start + begin; i < start + end; ++i) {
        candidates[i] = job.candidate(group, ranked[i].index);
        candidates[i].live = !suppressed(job, group, candidates, earlier, candidates[i]);
      }
    });
    for (int i = start; i < start + size; ++i)
      if (candidates[i].live &&
          !suppressed(job, group, candidates + earlier, kept - earlier, candidates[i]))
        candidates[kept++] = candidates[i];
  }
  for (int i = 0; i < kept; ++i) {
    if (job.keep) job.keep[job.score_at(group, candidates[i].index)] = 1;
    if (job.kept) job.kept_of(group)[i] = candidates[i].index;
  }
  if (job.kept) job.kept_of(group)[job.count] = kept;
}

}  // namespace

void box_overlaps(const Context& context, const OverlapJob& job) {
  parallel_for(context, job.first.count + job.second.count, kBoxGrain,
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) job.prepare(i);
               });
  if (job.aligned)
    return parallel_for(context, job.first.count, kBoxGrain, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) job.fill(row, row, row);
    });
  const int64_t columns = job.second.count;
  parallel_for(context, job.first.count * columns, kPairGrain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin / columns; row * columns < end; ++row) {
      const int64_t start = row * columns, stop = std::min(end, start + columns);
      for (int64_t pair = std::max(begin, start); pair < stop; ++pair)
        job.fill(pair, row, pair - start);
    }
  });
}

void points_in_boxes(const Context& context, const InsideJob& job) {
  parallel_for(context, job.rows.count, kBoxGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) job.boxes[i] = ScreenedBox::of(job.rows, i);
  });
  const int count = job.boxes_each;
  const int64_t grain = ceil_div(kPairGrain, count + 1);
  parallel_for(context, job.samples * job.points_each, grain, [&](int64_t begin, int64_t end) {
    for (int64_t point = begin; point < end; ++point) {
      if (!job.all) {
        job.out[point] = job.first_box(point);
        continue;
      }
      const ScreenedBox* boxes = job.boxes_for(point);
      const Sketch::Reach reach = job.reach_of(point);
      for (int box = 0; box < count; ++box)
        job.out[point * count + box] = job.holds(boxes[box], point, reach);
    }
  });
}

void suppress_boxes(const Context& context, const NmsJob& job, void* workspace) {
  if (job.keep) std::fill_n(job.keep, int64_t(job.groups) * job.count, 0);
  // Threads share the groups, or else the boxes of each group.
  const bool by_group = job.groups > 1 && (job.groups >= context.threads || job.count < 2048);
  Context within = context;
  if (by_group) within.threads = 1;
  const int64_t grain = by_group ? ceil_div(256, job.count + 1) : job.groups;
  parallel_for(context, job.groups, grain, [&](int begin, int end) {
    for (int group = begin; group < end; ++group)
      suppress_group(within, job, group,
                     static_cast<NmsJob::Ranked*>(workspace) + int64_t(group) * job.count);
  });
}

}  // namespace mmsparse::cpu
