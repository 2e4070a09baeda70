// The backward pass of patch attention on tensor cores, for 16-bit types.
//
// A block takes one head of one patch, and computes each weight once. It holds a chunk of queries
// in shared memory, which on large cards is the whole patch. Its warps take a span of keys into
// registers, with their gradients, and sweep over that chunk. They add to each query's gradient in
// turns, so every sum has a fixed order.
#include "common/carver.h"
#include "patches/fragments.cuh"

namespace mmsparse::cuda {
namespace {

constexpr int kMaxWarps = 8;
// The groups of 16 keys that a warp has registers for.
constexpr int groups_for(int width) { return 64 / width; }
template <class H>
constexpr int kGroups = groups_for(H::kWidth);

// 16 queries in shared memory. Absent ones are zeros throughout, and so add nothing.
template <int kWidth>
struct QueryGroup {
  Points<kWidth> points;        // the queries, and the gradients of their results
  float4 sums[kWidth / 8][32];  // their own gradients, as each lane holds them
  float deltas[32];  // -<grad, out>. Each two are there twice, as a product's sums start from them
  float log_sums[16];
  int rows[16];

  __device__ __forceinline__ void load(Sums (&to)[kWidth / 16]) const {
    MMS_UNROLL
    for (int i = 0; i < kWidth / 8; ++i) {
      const float4 four = sums[i][threadIdx.x % 32];
      memcpy(to[i / 2] + i % 2 * 4, &four, sizeof four);
    }
  }

  __device__ __forceinline__ void store(const Sums (&from)[kWidth / 16]) {
    MMS_UNROLL
    for (int i = 0; i < kWidth / 8; ++i) {
      const float* four = from[i / 2] + i % 2 * 4;
      sums[i][threadIdx.x % 32] = {four[0], four[1], four[2], four[3]};
    }
  }
};

// How the work is cut up, and the sums that go through global memory.
struct Work {
  int warps, chunk, shared_bytes;  // a block's, and the queries that it holds at once
  int splits;  // the blocks that share a patch's spans, where patches are too few to fill the card
  float* grad_queries;  // (splits, heads, places, width), if there are splits
  float* carried;   // (places, heads, 2, width): for keys and values, if there are several chunks
  float* borrowed;  // the same, always, for the keys that last patches borrow
  int64_t scratch_bytes;

  Work(const Context& context, const PatchJob& job) {
    const Patches& patches = job.patches;
    const int keys_each = 16 * groups_for(job.width);
    const int group_bytes = job.width == 16 ? sizeof(QueryGroup<16>) : sizeof(QueryGroup<32>);
    const int64_t groups = ceil_div(patches.size, 16);
    const int64_t chunks = ceil_div(groups, context.shared_bytes / group_bytes);
    chunk = 16 * int(ceil_div(groups, chunks));
    shared_bytes = chunk / 16 * group_bytes;
    warps = int(std::min<int64_t>(kMaxWarps, ceil_div(patches.size, keys_each)));
    const int64_t blocks = ceil_div(patches.rows, patches.size) * job.heads;
    splits = int(std::clamp<int64_t>(context.multiprocessors / blocks, 1,
                                     ceil_div(patches.size, warps * keys_each)));

    const int64_t channels = job.heads * job.width;
    const int64_t lent = std::min<int64_t>(int64_t(patches.clouds) * patches.size, patches.rows);
    Carver carver{static_cast<char*>(job.scratch)};
    grad_queries = carver.take<float>(splits > 1 ? splits * channels * patches.rows : 0);
    carried = carver.take<float>(chunks > 1 ? 2 * channels * patches.rows : 0);
    borrowed = carver.take<float>(2 * channels * lent);
    scratch_bytes = carver.used;
  }

  // Only clouds longer than a patch borrow, so these ranges never overlap.
  __device__ float* borrowed_key(const PatchJob& job, int cloud, int key, int head) const {
    const int64_t first = min(int64_t(cloud) * job.patches.size, int64_t(job.patches.start(cloud)));
    return borrowed + ((first + key) * job.heads + head) * 2 * job.width;
  }

  // Where the gradients of the key at `place`, and of its value, are kept while they are
  // unfinished.
  __device__ float* of_key(const PatchJob& job, const Patch& patch, int place, int head) const {
    if (place < patch.own) return borrowed_key(job, patch.cloud, place - patch.first_key, head);
    return carried + 2 * job.in_out(place, head);
  }
};

// Of an 8 x 8 quarter of a fragment.
__device__ __forceinline__ uint32_t transposed(uint32_t quarter) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(quarter));
  return quarter;
}

template <int kSlices>
__device__ __forceinline__ void keep(float* to, int r, Sums (&sums)[kSlices]) {
  for_each_two(sums, r, [&](int column, float a, float b) {
    *reinterpret_cast<float2*>(to + column) = {a, b};
  });
}

template <int kSlices>
__device__ __forceinline__ void recall(const float* from, int r, Sums (&sums)[kSlices]) {
  for_each_two(sums, r, [&](int column, float& a, float& b) {
    const float2 two = *reinterpret_cast<const float2*>(from + column);
    a = two.x, b = two.y;
  });
}

// Fills `groups` with the queries from `first` to `end`.
template <class H>
__device__ __forceinline__ void load_queries(const PatchJob& job, int head, int first, int end,
                                             QueryGroup<H::kWidth>* groups) {
  using T = typename H::T;
  constexpr int kSegments = H::kWidth / 8, kBatch = 8;  // so that many reads are under way at once
  const int segment = threadIdx.x % kSegments, at_once = blockDim.x / kSegments;
  const int count = end - first, padded = round_up(count, 16);
  const float* log_sums = static_cast<const float*>(job.log_sums) + job.in_sums(first, head);
  for (int start = threadIdx.x / kSegments; start < padded; start += kBatch * at_once) {
    int rows[kBatch];
    float logs[kBatch];
    Pack<T, 8> grads[kBatch], outs[kBatch];
    MMS_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int point = min(start + i * at_once, count - 1);
      rows[i] = job.patches.row_of(job.patches.entry(first + point));
      logs[i] = log_sums[point];
    }
    MMS_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      grads[i] = load_pack<8>(head_of<T>(job, job.grad, head)[rows[i]] + 8 * segment);
      outs[i] = load_pack<8>(head_of<T>(job, job.out, head)[rows[i]] + 8 * segment);
      const int point = start + i * at_once;
      if (point < padded)
        groups[point / 16].points.fetch(
            point % 16, 0, segment, part_of<T>(job, job.qkv, kQuery, head)[rows[i]], point < count);
    }
    MMS_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int point = start + i * at_once, own = point % 16;
      if (point >= padded) break;
      if (point >= count) grads[i] = outs[i] = {}, logs[i] = 0;
      float delta = 0;
      MMS_UNROLL
      for (int c = 0; c < 8; ++c) delta -= float(grads[i][c]) * float(outs[i][c]);
      MMS_UNROLL
      for (int step = 1; step < kSegments; step *= 2)
        delta += __shfl_xor_sync(kAllLanes, delta, step);
      QueryGroup<H::kWidth>& group = groups[point / 16];
      memcpy(__builtin_assume_aligned(group.points.at(own, 1, segment), 16), &grads[i], 16);
      if (segment < 2) group.deltas[own / 2 * 4 + own % 2 + 2 * segment] = delta;
      if (segment == 0) group.log_sums[own] = logs[i], group.rows[own] = rows[i];
    }
  }
  const Sums zeros[H::kSlices] = {};
  for (int group = threadIdx.x / 32; 16 * group < count; group += blockDim.x / 32)
    groups[group].store(zeros);
  commit_copies();
}

// Writes the gradients of those queries, or a split's share of them.
template <class H>
__device__ __forceinline__ void store_queries(const PatchJob& job, const Work& work, int head,
                                              int first, int end,
                                              const QueryGroup<H::kWidth>* groups) {
  const auto to = part_of<typename H::T>(job, job.grad_qkv, kQuery, head);
  for (int group = threadIdx.x / 32; first + 16 * group < end; group += work.warps) {
    Sums sums[H::kSlices];
    groups[group].load(sums);
    MMS_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int point = 8 * r + threadIdx.x % 32 / 4, place = first + 16 * group + point;
      if (place >= end) continue;
      if (work.splits > 1)
        keep(work.grad_queries + job.in_sums(place, blockIdx.y * job.heads + head) * H::kWidth, r,
             sums);
      else
        store_row(to[groups[group].rows[point]], r, sums, job.scale);
    }
  }
}

// 16 keys of a warp. A thread's rows are keys, and its columns are queries.
template <class H>
struct Keys {
  Fragment keys[H::kSlices], values[H::kSlices], by_point[H::kSlices];
  Sums grad_keys[H::kSlices] = {}, grad_values[H::kSlices] = {};
};

// Takes the warp's keys from the place `first` on. With `resumes`, their gradients go on from what
// earlier chunks left.
template <class H>
__device__ __forceinline__ void load_keys(Keys<H> (&own)[kGroups<H>], const PatchJob& job,
                                          const Work& work, const Patch& patch, int head, int first,
                                          bool resumes) {
  using T = typename H::T;
  Group<H> groups[kGroups<H>];
  MMS_UNROLL
  for (int g = 0; g < kGroups<H>; ++g) {
    groups[g] = {job, first + 16 * g, patch.end};
    groups[g].load(own[g].keys, part_of<T>(job, job.qkv, kKey, head));
    groups[g].load(own[g].values, part_of<T>(job, job.qkv, kValue, head));
  }
  MMS_UNROLL
  for (int g = 0; g < kGroups<H>; ++g) {
    MMS_UNROLL
    for (int r = 0; r < 2; ++r)
      if (resumes && groups[g].has(r)) {
        const float* kept = work.of_key(job, patch, groups[g].places[r], head);
        recall(kept, r, own[g].grad_keys);
        recall(kept + H::kWidth, r, own[g].grad_values);
      }
    // Absent keys are copies, whose weights cannot overflow. These zeros leave them out.
    MMS_UNROLL
    for (int i = 0; i < 4 * H::kSlices; ++i)
      own[g].by_point[i / 4][i % 4] =
          transposed(groups[g].has(i % 2) ? own[g].keys[i / 4][i % 4] : 0);
  }
}

// Writes the keys' gradients to their rows if they are `complete` and not borrowed, or else keeps
// them.
template <class H>
__device__ __forceinline__ void store_keys(Keys<H> (&own)[kGroups<H>], const PatchJob& job,
                                           const Work& work, const Patch& patch, int head,
                                           int first, bool complete) {
  using T = typename H::T;
  Group<H> groups[kGroups<H>];  // looked up again, since the sweep needs all registers
  MMS_UNROLL
  for (int g = 0; g < kGroups<H>; ++g) groups[g] = {job, opaque(first) + 16 * g, patch.end};
  MMS_UNROLL
  for (int g = 0; g < kGroups<H>; ++g) {
    MMS_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (!groups[g].has(r)) continue;
      const int place = groups[g].places[r], row = groups[g].rows[r];
      if (complete && place >= patch.own) {
        store_row(part_of<T>(job, job.grad_qkv, kKey, head)[row], r, own[g].grad_keys, job.scale);
        store_row(part_of<T>(job, job.grad_qkv, kValue, head)[row], r, own[g].grad_values, 1);
      } else {
        float* kept = work.of_key(job, patch, place, head);
        keep(kept, r, own[g].grad_keys);
        keep(kept + H::kWidth, r, own[g].grad_values);
      }
    }
  }
}

// The warp's keys meet the groups of queries from `first` to `end`. One group of keys is
// weighed while the tensor cores score the next and add up the one before.
template <class H>
__device__ __forceinline__ void meet(Keys<H> (&own)[kGroups<H>], QueryGroup<H::kWidth>* first,
                                     QueryGroup<H::kWidth>* end, float factor) {
  using T = typename H::T;
  Fragment queries[H::kSlices], grads[H::kSlices];
  Pack<float, 4> deltas[2];
  Sums scores[2], grad_scores[2];
  const auto look_at = [&](QueryGroup<H::kWidth>& group) {
    group.points.load_by_channel(queries, 0);
    group.points.load_by_channel(grads, 1);
    deltas[0] = load_pack<4>(group.deltas + 2 * column_of(0));
    deltas[1] = load_pack<4>(group.deltas + 2 * column_of(4));
  };
  const auto score = [&](int g) {
    MMS_UNROLL
    for (int i = 0; i < 8; ++i) scores[g % 2][i] = 0, grad_scores[g % 2][i] = deltas[i / 4][i % 4];
    dots<H>(scores[g % 2], own[g].keys, queries);
    dots<H>(grad_scores[g % 2], own[g].values, grads);
  };
  look_at(*first);
  score(0);
#pragma unroll 1
  for (QueryGroup<H::kWidth>* group = first; group < end; ++group) {
    const Pack<float, 2> log_sums[2] = {load_pack<2>(group->log_sums + column_of(0)),
                                        load_pack<2>(group->log_sums + column_of(4))};
    Fragment queries_by_point[H::kSlices], grads_by_point[H::kSlices], weights[2], narrowed[2];
    Sums grad_queries[H::kSlices];
    group->points.load_by_point(queries_by_point, 0);
    group->points.load_by_point(grads_by_point, 1);
    group->load(grad_queries);
    const auto weigh = [&](int g) {
      MMS_UNROLL
      for (int i = 0; i < 8; ++i) {
        scores[g % 2][i] = power_of_two(scores[g % 2][i] * factor - log_sums[i / 4][i % 2]);
        grad_scores[g % 2][i] *= scores[g % 2][i];
      }
      narrow<T>(weights[g % 2], scores[g % 2]);
      narrow<T>(narrowed[g % 2], grad_scores[g % 2]);
    };
    const auto add = [&](int g) {
      const Fragment& n = narrowed[g % 2];
      const Fragment by_query = {transposed(n[0]), transposed(n[2]), transposed(n[1]),
                                 transposed(n[3])};
      add_weighted<H>(own[g].grad_values, weights[g % 2], grads_by_point);
      add_weighted<H>(own[g].grad_keys, n, queries_by_point);
      add_weighted<H>(grad_queries, by_query, own[g].by_point);
    };
    MMS_UNROLL
    for (int g = 0; g < kGroups<H>; ++g) {
      if (g == kGroups<H> - 1) look_at(group + 1 < end ? group[1] : *group);
      if (g > 0) add(g - 1);
      score((g + 1) % kGroups<H>);
      weigh(g);
    }
    add(kGroups<H> - 1);
    group->store(grad_queries);
  }
}

template <class H>
__global__ __launch_bounds__(32 * kMaxWarps) void gradient_kernel(const PatchJob job,
                                                                  const Work work) {
  extern __shared__ uint4 memory[];
  auto* const queries = reinterpret_cast<QueryGroup<H::kWidth>*>(memory);
  const int head = blockIdx.x % job.heads, split = blockIdx.y, warp = threadIdx.x / 32;
  const Patch patch = job.patches[blockIdx.x / job.heads];
  if (patch.spare) {
    if (split == 0) clear_rows<uint4>(job, job.grad_qkv, 3, head, patch.own, patch.end);
    return;
  }
  const float factor = job.scale * kLog2E;
  const int span = work.warps * kGroups<H> * 16;

  for (int first = patch.own; first < patch.end; first += work.chunk) {
    const int end = min(first + work.chunk, patch.end), groups = (end - first + 15) / 16;
    load_queries<H>(job, head, first, end, queries);

    for (int start = patch.first_key + split * span; start < patch.end;
         start += work.splits * span) {
      const int first_key = start + warp * kGroups<H> * 16;
      Keys<H> own[kGroups<H>];
      load_keys<H>(own, job, work, patch, head, first_key, first > patch.own);
      wait_copies<0>();
      const int each = (groups + work.warps - 1) / work.warps;
#pragma unroll 1
      for (int turn = warp; turn < warp + work.warps; ++turn) {
        const int from = (turn < work.warps ? turn : turn - work.warps) * each;
        __syncthreads();
        if (first_key < patch.end && from < groups)
          meet<H>(own, queries + from, queries + min(from + each, groups), factor);
      }
      store_keys<H>(own, job, work, patch, head, first_key, end == patch.end);
    }

    wait_copies<0>();  // a split may have had no span
    __syncthreads();
    store_queries<H>(job, work, head, first, end, queries);
    __syncthreads();
  }
}

// A thread takes eight channels of a key, or of its value, that a cloud's last patch may borrow.
template <class T>
__global__ void add_borrowed_kernel(const PatchJob job, const Work work) {
  const int size = job.patches.size, segments = job.width / 4;
  const int column = item_index() % segments * 8, head = item_index() / segments % job.heads;
  const int64_t slot = item_index() / segments / job.heads;
  if (slot >= int64_t(job.patches.clouds) * size) return;
  const int cloud = slot / size, key = slot % size, end = job.patches.start(cloud + 1);
  const int points = end - job.patches.start(cloud);
  if (points <= size || key >= (size - points % size) % size) return;
  const int row = job.patches.row(end - size + key, end), part = kKey + column / job.width;
  T* to = static_cast<T*>(job.grad_qkv) + job.in_qkv(row, part, head) + column % job.width;
  const auto added = load_pack<8>(work.borrowed_key(job, cloud, key, head) + column);
  auto sums = load_pack<8>(to);
  MMS_UNROLL
  for (int i = 0; i < 8; ++i)
    sums[i] = T(float(sums[i]) + added[i] * (part == kKey ? float(job.scale) : 1));
  store_pack(to, sums);
}

// A thread takes one channel of a query.
template <class T>
__global__ void add_splits_kernel(const PatchJob job, const Work work) {
  const int64_t point = item_index() / job.width, each = job.in_sums(0, job.heads) * job.width;
  const int row = job.patches.row(point % job.patches.rows, job.patches.start(job.patches.clouds));
  if (item_index() >= each || row < 0) return;
  float sum = 0;
  for (int split = 0; split < work.splits; ++split)
    sum += work.grad_queries[split * each + item_index()];
  static_cast<T*>(
      job.grad_qkv)[job.in_qkv(row, kQuery, point / job.patches.rows) + item_index() % job.width] =
      T(sum * float(job.scale));
}

template <class H>
void launch(const Context& context, const PatchJob& job) {
  using T = typename H::T;
  const Work work(context, job);
  const Patches& patches = job.patches;
  check(cudaFuncSetAttribute(gradient_kernel<H>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             context.shared_bytes));
  const dim3 grid(patches.count() * job.heads, work.splits);
  gradient_kernel<H><<<grid, 32 * work.warps, work.shared_bytes, stream_of(context)>>>(job, work);
  launch_items(context, add_borrowed_kernel<T>,
               int64_t(patches.clouds) * patches.size * job.heads * job.width / 4, job, work);
  if (work.splits > 1)
    launch_items(context, add_splits_kernel<T>, job.in_sums(0, job.heads) * job.width, job, work);
}

}  // namespace

int64_t tensor_core_scratch_bytes(const Context& context, const PatchJob& job) {
  return Work(context, job).scratch_bytes;
}

void attend_on_tensor_cores_backward(const Context& context, const PatchJob& job) {
  dispatch_heads(job, [&](auto heads) { launch<decltype(heads)>(context, job); });
}

}  // namespace mmsparse::cuda
