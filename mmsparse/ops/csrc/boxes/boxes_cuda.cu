#include "boxes/boxes.h"
#include "common/warp.cuh"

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
  job.fill(pair, row, job.aligned ? pair : pair - row * job.second.count);
}

__global__ void prepare_boxes_kernel(const InsideJob job) {
  const int64_t i = item_index();
  if (i < job.rows.count) job.boxes[i] = ScreenedBox::of(job.rows, i);
}

__global__ void first_box_kernel(const InsideJob job) {
  const int64_t point = item_index();
  if (point < job.samples * job.points_each) job.out[point] = job.first_box(point);
}

__global__ void all_boxes_kernel(const InsideJob job) {
  const int64_t pair = item_index(), point = pair / job.boxes_each;
  if (point >= job.samples * job.points_each) return;
  const ScreenedBox& box = job.boxes_for(point)[pair - point * job.boxes_each];
  job.out[pair] = job.holds(box, point, job.reach_of(point));
}

// Sorts in one launch: a warp counts the boxes that precede its own. The mask is quadratic anyway.
template <class T>
__global__ void rank_kernel(const NmsJob job) {
  const int64_t item = item_index() / 32;
  if (item >= int64_t(job.groups) * job.count) return;
  const int group = item / job.count, index = item % job.count, lane = threadIdx.x % 32;
  const T* scores = static_cast<const T*>(job.scores.data) + job.score_at(group, 0);
  const T score = scores[int64_t(index) * job.classes];
  int rank = 0;
  for (int other = lane; other < job.count; other += 32)
    rank += NmsJob::precedes(scores[int64_t(other) * job.classes], other, score, index);
  for (int step = 16; step; step /= 2) rank += __shfl_xor_sync(kAllLanes, rank, step);
  if (lane == 0) job.candidates[int64_t(group) * job.count + rank] = job.candidate(group, index);
}

constexpr int kMaskWarps = 4;

// Some warps mark the later candidates that theirs would suppress. Rows of candidates that are not
// live, and words before the diagonal, are neither written nor read.
__global__ void mask_kernel(const NmsJob job, uint32_t* mask) {
  const int64_t item = item_index() / (32 * kMaskWarps);
  if (item >= int64_t(job.groups) * job.count) return;
  const int group = int(item) / job.count, row = int(item) % job.count, lane = threadIdx.x % 32;
  const Candidate* candidates = job.candidates + (item - row);
  const Candidate own = candidates[row];
  if (!own.live) return;
  for (int word = row / 32 + threadIdx.x / 32 % kMaskWarps; word < job.words();
       word += kMaskWarps) {
    const int column = word * 32 + lane;
    const bool hit = column > row && column < job.count && candidates[column].live &&
                     job.suppresses(group, own, candidates[column]);
    const uint32_t bits = __ballot_sync(kAllLanes, hit);
    if (lane == 0) mask[item * job.words() + word] = bits;
  }
}

// A block walks one group, 32 candidates at a time, and every warp settles those 32 for itself.
// A small mask is first copied to shared memory, as each step would wait for it twice.
__global__ void sweep_kernel(const NmsJob job, const uint32_t* mask) {
  constexpr int kRoom = 12 * 1024;
  static_assert(kMaxNmsBoxes / 32 <= kRoom);
  __shared__ uint32_t removed[kRoom];
  const int group = blockIdx.x, lane = lane_index(), words = job.words();
  const Candidate* candidates = job.candidates + int64_t(group) * job.count;
  mask += int64_t(group) * job.count * words;
  for (int row = threadIdx.x; row < words * kWarp; row += kBlock) {
    const uint32_t live = lanes_where(row < job.count && candidates[row].live);
    if (lane == 0) removed[row / kWarp] = ~live;
  }
  if ((job.count + 1) * words <= kRoom) {
#pragma unroll 16
    for (int i = threadIdx.x; i < job.count * words; i += kBlock)
      removed[words + i] = __ldg(mask + i);
    mask = removed + words;
  }
  for (int word = 0; word < words; ++word) {
    __syncthreads();
    const uint32_t* rows = mask + int64_t(word) * kWarp * words;
    uint32_t kept = ~removed[word];
    if (!kept) continue;
    const uint32_t diagonal = kept >> lane & 1 ? rows[lane * words + word] : 0;
    for (uint32_t left = lanes_where(diagonal & kept); left; left &= (left - 1) & kept)
      kept &= ~of_lane(diagonal, first_lane(left));
    for (int later = word + 1 + threadIdx.x; later < words; later += kBlock) {
      uint32_t victims = 0;
      MMS_UNROLL
      for (int bit = 0; bit < kWarp; ++bit)
        if (kept >> bit & 1) victims |= rows[bit * words + later];
      removed[later] |= victims;
    }
    __syncthreads();
    if (threadIdx.x == 0) removed[word] = ~kept;
  }
  __syncthreads();
  int total = 0;
  for (int word = 0; word < words; total += __popc(~removed[word++])) {
    const int row = word * kWarp + lane;
    if (row % kBlock != threadIdx.x || row >= job.count) continue;
    const uint32_t kept = ~removed[word];
    const int index = candidates[row].index;
    const bool stays = kept >> lane & 1;
    if (job.keep) job.keep[job.score_at(group, index)] = stays;
    if (job.kept && stays) job.kept_of(group)[total + __popc(kept & ((1u << lane) - 1))] = index;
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
  launch_items(context, job.scores.wide ? rank_kernel<double> : rank_kernel<float>, lanes, job);
  launch_items(context, mask_kernel, lanes * kMaskWarps, job, mask);
  launch_items(context, sweep_kernel, int64_t(job.groups) * kBlock, job, mask);
}

}  // namespace mmsparse::cuda
