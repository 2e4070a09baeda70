#include "boxes/boxes.h"
#include "common/cuda.cuh"

namespace mmsparse::cuda {
namespace {

__global__ void prepare_pairs_kernel(const OverlapJob job) {
  const int64_t i = item_index();
  if (i < job.first.count + job.second.count) job.prepare(i);
}

__global__ void overlap_kernel(const OverlapJob job, int64_t pairs) {
  const int64_t pair = item_index();
  if (pair >= pairs) return;
  const int64_t row = job.aligned ? pair : pair / job.second.count;
  job.out.store(pair, job.overlap(row, job.aligned ? pair : pair - row * job.second.count));
}

__global__ void prepare_boxes_kernel(const InsideJob job) {
  const int64_t i = item_index();
  if (i < job.rows.count) job.boxes[i] = job.rows.load(i);
}

__global__ void first_box_kernel(const InsideJob job) {
  const int64_t point = item_index();
  if (point < job.samples * job.points_each) job.out[point] = job.first_box(point);
}

__global__ void all_boxes_kernel(const InsideJob job) {
  const int64_t pair = item_index(), point = pair / job.boxes_each;
  if (point >= job.samples * job.points_each) return;
  const Box& box = job.boxes_for(point)[pair - point * job.boxes_each];
  job.out[pair] =
      box.holds(job.points[3 * point], job.points[3 * point + 1], job.points[3 * point + 2]);
}

// Sorts in one launch: a warp counts the boxes that precede its own. The mask is quadratic anyway.
__global__ void rank_kernel(const NmsJob job) {
  const int64_t item = item_index() / 32;
  if (item >= int64_t(job.groups) * job.count) return;
  const int group = item / job.count, index = item % job.count, lane = threadIdx.x % 32;
  const int64_t first = job.score_at(group, 0);
  const double score = job.scores[first + int64_t(index) * job.classes];
  int rank = 0;
  for (int other = lane; other < job.count; other += 32)
    rank += NmsJob::precedes(job.scores[first + int64_t(other) * job.classes], other, score, index);
  for (int step = 16; step; step /= 2) rank += __shfl_xor_sync(kAllLanes, rank, step);
  if (lane == 0) job.candidates[int64_t(group) * job.count + rank] = job.candidate(group, index);
}

// A warp marks the later candidates that its own would suppress. Rows of candidates that are not
// live, and words before the diagonal, are neither written nor read.
__global__ void mask_kernel(const NmsJob job, uint32_t* mask) {
  const int64_t item = item_index() / 32;
  if (item >= int64_t(job.groups) * job.count) return;
  const int row = item % job.count, lane = threadIdx.x % 32;
  const Candidate* candidates = job.candidates + (item - row);
  const Candidate own = candidates[row];
  if (!own.live) return;
  for (int word = row / 32; word < job.words(); ++word) {
    const int column = word * 32 + lane;
    const bool hit = column > row && column < job.count && candidates[column].live &&
                     job.suppresses(own, candidates[column]);
    const uint32_t bits = __ballot_sync(kAllLanes, hit);
    if (lane == 0) mask[item * job.words() + word] = bits;
  }
}

// A block walks one group, 32 candidates at a time. Every warp settles those 32 for itself, so one
// barrier a step is enough: a step reads removed[word] and writes only later words.
__global__ void sweep_kernel(const NmsJob job, const uint32_t* mask) {
  __shared__ uint32_t removed[kMaxNmsBoxes / 32];
  const int group = blockIdx.x, lane = threadIdx.x % 32, words = job.words();
  const Candidate* candidates = job.candidates + int64_t(group) * job.count;
  mask += int64_t(group) * job.count * words;
  for (int word = threadIdx.x; word < words; word += kBlock) removed[word] = 0;
  int total = 0;
  for (int word = 0; word < words; ++word) {
    const int row = word * 32 + lane;
    const bool live = row < job.count && candidates[row].live;
    const uint32_t diagonal = live ? mask[int64_t(row) * words + word] : 0;
    __syncthreads();
    uint32_t kept = __ballot_sync(kAllLanes, live) & ~removed[word];
    MMS_UNROLL
    for (int bit = 0; bit < 32; ++bit) {
      const uint32_t victims = __shfl_sync(kAllLanes, diagonal, bit);
      if (kept >> bit & 1) kept &= ~victims;
    }
    for (int later = word + 1 + threadIdx.x; later < words; later += kBlock) {
      uint32_t victims = 0;
      MMS_UNROLL
      for (int bit = 0; bit < 32; ++bit)
        if (kept >> bit & 1) victims |= mask[int64_t(word * 32 + bit) * words + later];
      removed[later] |= victims;
    }
    if (threadIdx.x < 32 && row < job.count) {
      const int index = candidates[row].index;
      const bool stays = kept >> lane & 1;
      if (job.keep) job.keep[job.score_at(group, index)] = stays;
      if (job.kept && stays) job.kept_of(group)[total + __popc(kept & ((1u << lane) - 1))] = index;
    }
    total += __popc(kept);
  }
  if (job.kept && threadIdx.x == 0) job.kept_of(group)[job.count] = total;
}

}  // namespace

void box_overlaps(const Context& context, const OverlapJob& job) {
  const int64_t pairs = job.first.count * (job.aligned ? 1 : job.second.count);
  launch_items(context, prepare_pairs_kernel, job.first.count + job.second.count, job);
  launch_items(context, overlap_kernel, pairs, job, pairs);
}

void points_in_boxes(const Context& context, const InsideJob& job) {
  const int64_t points = job.samples * job.points_each;
  launch_items(context, prepare_boxes_kernel, job.rows.count, job);
  if (job.all)
    launch_items(context, all_boxes_kernel, points * job.boxes_each, job);
  else
    launch_items(context, first_box_kernel, points, job);
}

void suppress_boxes(const Context& context, const NmsJob& job, void* workspace) {
  uint32_t* mask = static_cast<uint32_t*>(workspace);
  const int64_t lanes = int64_t(job.groups) * job.count * 32;
  launch_items(context, rank_kernel, lanes, job);
  launch_items(context, mask_kernel, lanes, job, mask);
  launch_items(context, sweep_kernel, int64_t(job.groups) * kBlock, job, mask);
}

}  // namespace mmsparse::cuda
