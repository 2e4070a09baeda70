// The forward pass of patch attention on tensor cores, for 16-bit types. At these widths it is
// bound by the powers and the instructions around them, and not by the products.
#include "patches/fragments.cuh"

namespace mmsparse::cuda {
namespace {

constexpr int kThreads = 128, kGroups = 2;  // a warp has that many groups of 16 queries
constexpr int kChunk = 128;                 // the keys that come to shared memory at once
using Tile = PatchTile<kThreads / 32 * kGroups * 16>;

// Over the four threads that share a row.
__device__ __forceinline__ float row_maximum(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

// Of each half of two words of positive numbers.
template <class T>
__device__ __forceinline__ uint32_t larger_halves(uint32_t a, uint32_t b) {
#if MMS_AMPERE
  if constexpr (std::is_same_v<T, __half>)
    asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else
    asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  return __vmaxu2(a, b);
#endif
}

// The queries of a warp, and their running softmax.
//
// A softmax may subtract any number that keeps its weights in range. So a row keeps the maximum of
// its first scores, and looks for a new one only when a weight has grown too large.
template <class H>
struct Queries {
  using T = typename H::T;
  using Keys = Points<H::kWidth>;

  float factor;  // from a score to its power of two
  Fragment queries[kGroups][H::kSlices];
  float shifts[kGroups][2];
  Sums sums[kGroups][H::kSlices] = {};
  float totals[kGroups][4] = {};  // those of the thread's rows are entries 0 and 2
  // These are added up a step late, so that the tensor cores work while the next powers are taken.
  Fragment weights[kGroups] = {}, values[H::kSlices] = {};

  __device__ __forceinline__ void add(int g) {
    const uint32_t ones = pack_two<T>(1, 1);
    add_weighted<H>(sums[g], weights[g], values);
    mma<T, false>(totals[g], weights[g], ones, ones);
  }

  // Only the first `count` keys exist.
  __device__ __forceinline__ void score(Sums (&scores)[kGroups], Keys& keys, int count) const {
    Fragment by_channel[H::kSlices];
    keys.load_by_channel(by_channel, 0);
    MMS_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      MMS_UNROLL
      for (int i = 0; i < 8; ++i)
        scores[g][i] = count >= 16 || column_of(i) < count ? 0 : -INFINITY;
      dots<H>(scores[g], queries[g], by_channel);
    }
  }

  __device__ __forceinline__ void weigh(int g, const Sums& scores) {
    Sums powers;
    MMS_UNROLL
    for (int i = 0; i < 8; ++i) powers[i] = power_of_two(scores[i] * factor - shifts[g][i / 2 % 2]);
    narrow<T>(weights[g], powers);
  }

  __device__ __forceinline__ void raise_shifts(int g, const Sums& scores) {
    MMS_UNROLL
    for (int r = 0; r < 2; ++r) {
      const float* own = scores + 2 * r;
      const float most = row_maximum(fmaxf(fmaxf(own[0], own[1]), fmaxf(own[4], own[5])));
      const float raised = fmaxf(shifts[g][r], most * factor);
      const float shrink = power_of_two(shifts[g][r] - raised);
      shifts[g][r] = raised;
      totals[g][2 * r] *= shrink;
      for_each_two(sums[g], r, [&](int, float& a, float& b) { a *= shrink, b *= shrink; });
    }
  }

  __device__ __forceinline__ void meet(Keys& keys, int count) {
    Sums scores[kGroups];
    uint32_t most = 0;
    score(scores, keys, count);
    MMS_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      add(g);
      weigh(g, scores[g]);
      MMS_UNROLL
      for (const uint32_t two : weights[g]) most = larger_halves<T>(most, two);
    }
    keys.load_by_point(values, 1);
    const uint32_t limit = pack_two<T>(6e4f, 6e4f);  // nearly the largest float16
    if (__builtin_expect(__all_sync(kAllLanes, larger_halves<T>(most, limit) == limit), true))
      return;

    score(scores, keys, count);  // again, since keeping them would take registers
    MMS_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      raise_shifts(g, scores[g]);
      weigh(g, scores[g]);
    }
  }
};

// Brings a patch's keys and values to shared memory. They come a chunk ahead of their use, and
// their rows a chunk before that. The last key stands in for those after it.
template <class H>
class KeyFetcher {
 public:
  __device__ KeyFetcher(const PatchJob& job, const Tile& tile)
      : job(job),
        keys(part_of<T>(job, job.qkv, kKey, tile.head)),
        next(tile.patch.first_key),
        end(tile.patch.end) {
    look_up();
  }

  __device__ __forceinline__ void fetch_next(Points<H::kWidth> (&chunk)[kChunk / 16]) {
    const int point = threadIdx.x / kSegments, segment = threadIdx.x % kSegments;
    MMS_UNROLL
    for (int i = 0; i < kChunk / kAtOnce; ++i) {
      Points<H::kWidth>& to = chunk[i * kAtOnce / 16 + point / 16];
      const T* key = keys[job.patches.row_of(entries[i])];
      to.fetch(point % 16, 0, segment, key, true);
      to.fetch(point % 16, 1, segment, key + job.heads * H::kWidth, true);
    }
    commit_copies();
    next += kChunk;
    look_up();
  }

 private:
  using T = typename H::T;
  static constexpr int kSegments = H::kWidth / 8, kAtOnce = kThreads / kSegments;

  __device__ __forceinline__ void look_up() {
    MMS_UNROLL
    for (int i = 0; i < kChunk / kAtOnce; ++i)
      entries[i] =
          job.patches.entry(min(next + i * kAtOnce + int(threadIdx.x) / kSegments, end - 1));
  }

  const PatchJob& job;
  const Vectors<T> keys;
  int next, end, entries[kChunk / kAtOnce];
};

template <class H>
__global__ __launch_bounds__(kThreads,
                             H::kWidth == 16 ? 6 : 4) void attend_kernel(const PatchJob job) {
  using T = typename H::T;
  __shared__ Points<H::kWidth> chunks[2][kChunk / 16];
  const Tile tile(job);
  if (tile.idle()) return tile.clear_if_spare<uint4>(job, job.out, 1);
  const int first_query = tile.first + threadIdx.x / 32 * kGroups * 16, end = tile.patch.end;

  KeyFetcher<H> fetcher(job, tile);
  Queries<H> own;
  own.factor = job.scale * kLog2E;
  MMS_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    Group<H>(job, first_query + 16 * g, end)
        .load(own.queries[g], part_of<T>(job, job.qkv, kQuery, tile.head));
    own.shifts[g][0] = own.shifts[g][1] = -INFINITY;  // so the first weights are too large
  }
  fetcher.fetch_next(chunks[0]);

  for (int first = tile.patch.first_key, stage = 0; first < end; first += kChunk, stage ^= 1) {
    wait_copies<0>();
    __syncthreads();
    if (first + kChunk < end) fetcher.fetch_next(chunks[stage ^ 1]);
    Points<H::kWidth>* keys = chunks[stage];
    int left = first_query < end ? min(kChunk, end - first) : 0;
#pragma unroll 1
    for (; left >= 16; left -= 16) own.meet(*keys++, 16);
    if (left > 0) own.meet(*keys, left);
  }

  MMS_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    const Group<H> group(job, first_query + 16 * g, end);
    own.add(g);
    MMS_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (!group.has(r)) continue;
      const float total = own.totals[g][2 * r];
      store_row(head_of<T>(job, job.out, tile.head)[group.rows[r]], r, own.sums[g],
                __fdividef(1, total));
      if (job.log_sums && threadIdx.x % 4 == 0)
        static_cast<float*>(job.log_sums)[job.in_sums(group.places[r], tile.head)] =
            own.shifts[g][r] + __log2f(total);
    }
  }
}

}  // namespace

void attend_on_tensor_cores(const Context& context, const PatchJob& job) {
  dispatch_heads(job, [&](auto heads) {
    attend_kernel<decltype(heads)><<<Tile::blocks(job), kThreads, 0, stream_of(context)>>>(job);
  });
}

}  // namespace mmsparse::cuda
