// Patch attention on tensor cores, for 16-bit types.
#include "patches/fragments.cuh"

namespace mmsparse::cuda {
namespace {

// Calls step(chunk, point, keys left, whole) for each round of a sweep over a patch's keys. `whole`
// says at compile time that all of the round's keys exist.
template <class P, class Step>
__device__ __forceinline__ void sweep_keys(const PatchJob& job, const typename P::Tile& tile,
                                           Step step) {
  using T = typename P::T;
  __shared__ Chunk<P> chunks[2];
  const T* qkv = static_cast<const T*>(job.qkv);
  const int pitch = 3 * job.heads * P::kWidth, end = tile.patch.end;
  const bool busy = tile.first + int(threadIdx.x / 32) * P::kGroups * 16 < tile.end;
  sweep<P>(
      job, chunks, {qkv + job.in_qkv(0, kKey, tile.head), pitch},
      {qkv + job.in_qkv(0, kValue, tile.head), pitch}, tile.patch.first_key, end, [](int, int) {},
      [&](int stage, int first) {
        const int count = busy ? min(P::kChunk, end - first) : 0;
        int point = 0;
#pragma unroll 1
        for (; point + 16 * P::kStep <= count; point += 16 * P::kStep)
          step(chunks[stage], point, 0, std::true_type());
        if (point < count) step(chunks[stage], point, count - point, std::false_type());
      });
}

template <class P>
__device__ __forceinline__ void dots(Sums& sums, const Fragment (&own)[P::kSlices],
                                     const Fragment (&met)[P::kSlices]) {
  MMS_UNROLL
  for (int s = 0; s < P::kSlices; ++s) multiply<typename P::T>(sums, own[s], met[s]);
}

template <class P>
__device__ __forceinline__ void add_weighted(Sums (&sums)[P::kSlices], const Fragment& weights,
                                             const Fragment (&met)[P::kSlices]) {
  MMS_UNROLL
  for (int s = 0; s < P::kSlices; ++s) multiply<typename P::T>(sums[s], weights, met[s]);
}

// A softmax may subtract any number that keeps its weights in range. So a row keeps the maximum of
// its first scores, and looks for a new one only when its sum of weights shows an overflow.
template <class P>
__global__ __launch_bounds__(P::kThreads, P::kBlocks) void attend_kernel(const PatchJob job) {
  using T = typename P::T;
  constexpr int kGroups = P::kGroups, kStep = P::kStep;
  constexpr float kLargestTotal = 1e12f;  // for bfloat16, whose weights hardly ever overflow
  const typename P::Tile tile(job);
  if (tile.idle()) return tile.clear_if_spare(job, job.out, 1);
  const int channels = job.heads * P::kWidth;
  const float factor = job.scale * kLog2E;
  const uint32_t ones = pack_two<T>(1, 1);

  Fragment queries[kGroups][P::kSlices];
  Sums sums[kGroups][P::kSlices] = {};
  float totals[kGroups][4] = {}, shifts[kGroups][2];
  MMS_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    const T* first = static_cast<const T*>(job.qkv) + job.in_qkv(0, kQuery, tile.head);
    Group<P>(job, tile, g).load(queries[g], first, 3 * channels);
    shifts[g][0] = shifts[g][1] = -INFINITY;
  }

  bool started = false;
  sweep_keys<P>(job, tile, [&](const Chunk<P>& chunk, int point, int left, auto whole) {
    const auto for_each_score = [&](auto use) {
      MMS_UNROLL
      for (int k = 0; k < kStep; ++k) {
        Fragment keys[P::kSlices];
        chunk.load_by_channel(keys, point + 16 * k, 0);
        MMS_UNROLL
        for (int g = 0; g < kGroups; ++g) {
          Sums scores = {};
          dots<P>(scores, queries[g], keys);
          MMS_UNROLL
          for (int i = 0; i < 8; ++i)
            if (!whole && 16 * k + column_of(i) >= left) scores[i] = -INFINITY;
          use(k, g, scores);
        }
      }
    };
    const auto raise_shifts = [&] {
      float most[kGroups][2];
      MMS_UNROLL
      for (int g = 0; g < kGroups; ++g) most[g][0] = most[g][1] = -INFINITY;
      for_each_score([&](int, int g, const Sums& scores) {
        MMS_UNROLL
        for (int i = 0; i < 8; ++i) most[g][i / 2 % 2] = fmaxf(most[g][i / 2 % 2], scores[i]);
      });
      MMS_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        float shrink[2];
        MMS_UNROLL
        for (int r = 0; r < 2; ++r) {
          const float found = across_row(most[g][r], [](float a, float b) { return fmaxf(a, b); });
          const float raised = fmaxf(shifts[g][r], found * factor);
          shrink[r] = power_of_two(shifts[g][r] - raised);
          shifts[g][r] = raised;
          totals[g][2 * r] *= shrink[r];
        }
        MMS_UNROLL
        for (int i = 0; i < 8 * P::kSlices; ++i) sums[g][i / 8][i % 8] *= shrink[i / 2 % 2];
      }
    };

    Fragment weights[kStep][kGroups];
    float added[kGroups][4];
    for (bool raise = !started;; raise = true) {
      if (raise) raise_shifts();
      for_each_score([&](int k, int g, Sums& scores) {
        MMS_UNROLL
        for (int i = 0; i < 8; ++i) {
          scores[i] = P::template power<true>(i, scores[i] * factor - shifts[g][i / 2 % 2]);
          if (k == 0) added[g][i % 4] = 0;
        }
        narrow<T>(weights[k][g], scores);
        mma<T, false>(added[g], weights[k][g], ones, ones);
      });
      bool fits = true;
      MMS_UNROLL
      for (int g = 0; g < kGroups; ++g) fits &= added[g][0] + added[g][2] < kLargestTotal;
      if (__all_sync(kAllLanes, fits || raise)) break;
    }
    started = true;
    MMS_UNROLL
    for (int g = 0; g < kGroups; ++g) totals[g][0] += added[g][0], totals[g][2] += added[g][2];
    MMS_UNROLL
    for (int k = 0; k < kStep; ++k) {
      Fragment values[P::kSlices];
      chunk.load_by_point(values, point + 16 * k, 1);
      MMS_UNROLL
      for (int g = 0; g < kGroups; ++g) add_weighted<P>(sums[g], weights[k][g], values);
    }
  });

  MMS_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    const Group<P> group(job, tile, g);
    group.store(static_cast<T*>(job.out) + job.in_out(0, tile.head), channels, sums[g],
                1 / totals[g][0], 1 / totals[g][2]);
    MMS_UNROLL
    for (int r = 0; r < 2; ++r)
      if (job.log_sums && threadIdx.x % 4 == 0 && group.places[r] < tile.end)
        static_cast<float*>(job.log_sums)[job.in_sums(group.places[r], tile.head)] =
            shifts[g][r] + log2f(totals[g][2 * r]);
  }
}

template <class T>
__device__ __forceinline__ float dot_of_two(uint32_t a, uint32_t b) {
  T left[2], right[2];
  memcpy(left, &a, sizeof a), memcpy(right, &b, sizeof b);
  return float(left[0]) * float(right[0]) + float(left[1]) * float(right[1]);
}

template <class P>
__global__ __launch_bounds__(P::kThreads,
                             P::kBlocks) void query_gradient_kernel(const PatchJob job) {
  using T = typename P::T;
  constexpr int kGroups = P::kGroups;
  const typename P::Tile tile(job);
  if (tile.idle()) return tile.clear_if_spare(job, job.grad_qkv, 3);
  const int channels = job.heads * P::kWidth, head = tile.head * P::kWidth;
  const float factor = job.scale * kLog2E;

  Fragment queries[kGroups][P::kSlices], grads[kGroups][P::kSlices];
  Sums sums[kGroups][P::kSlices] = {};
  float log_sums[kGroups][2] = {}, deltas[kGroups][2] = {};
  MMS_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    const Group<P> group(job, tile, g);
    Fragment out[P::kSlices];
    group.load(queries[g], static_cast<const T*>(job.qkv) + head, 3 * channels);
    group.load(grads[g], static_cast<const T*>(job.grad) + head, channels);
    group.load(out, static_cast<const T*>(job.out) + head, channels);
    MMS_UNROLL
    for (int i = 0; i < 4 * P::kSlices; ++i)
      deltas[g][i % 2] += dot_of_two<T>(grads[g][i / 4][i % 4], out[i / 4][i % 4]);
    MMS_UNROLL
    for (int r = 0; r < 2; ++r) {
      deltas[g][r] = across_row(deltas[g][r], [](float a, float b) { return a + b; });
      if (group.places[r] >= tile.end) continue;
      const int64_t at = job.in_sums(group.places[r], tile.head);
      log_sums[g][r] = static_cast<const float*>(job.log_sums)[at];
      if (threadIdx.x % 4 == 0) static_cast<float*>(job.deltas)[at] = -deltas[g][r];
    }
  }

  sweep_keys<P>(job, tile, [&](const Chunk<P>& chunk, int point, int left, auto whole) {
    MMS_UNROLL
    for (int k = 0; k < P::kStep; ++k) {
      Fragment keys[P::kSlices], values[P::kSlices], keys_by_point[P::kSlices];
      chunk.load_by_channel(keys, point + 16 * k, 0);
      chunk.load_by_channel(values, point + 16 * k, 1);
      chunk.load_by_point(keys_by_point, point + 16 * k, 0);
      MMS_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        Sums scores = {}, grad_scores;
        MMS_UNROLL
        for (int i = 0; i < 8; ++i) grad_scores[i] = -deltas[g][i / 2 % 2];
        dots<P>(scores, queries[g], keys);
        dots<P>(grad_scores, grads[g], values);
        MMS_UNROLL
        for (int i = 0; i < 8; ++i) {
          grad_scores[i] *=
              P::template power<false>(i, scores[i] * factor - log_sums[g][i / 2 % 2]);
          if (!whole && 16 * k + column_of(i) >= left) grad_scores[i] = 0;
        }
        Fragment narrowed;
        narrow<T>(narrowed, grad_scores);
        add_weighted<P>(sums[g], narrowed, keys_by_point);
      }
    }
  });

  MMS_UNROLL
  for (int g = 0; g < kGroups; ++g)
    Group<P>(job, tile, g)
        .store(static_cast<T*>(job.grad_qkv) + head, 3 * channels, sums[g], job.scale, job.scale);
}

// Copies 4 bytes to shared memory, or zeros if not `present`.
__device__ __forceinline__ void copy_number(float* to, const float* from, bool present) {
#if MMS_AMPERE
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(present ? 4 : 0));
#else
  *to = present ? *from : 0;
#endif
}

// Here a thread's rows are keys, and its columns queries. Absent queries are zeros throughout, and
// so add nothing.
template <class P>
__global__ __launch_bounds__(P::kThreads, P::kBlocks) void key_gradient_kernel(const PatchJob job) {
  using T = typename P::T;
  constexpr int kGroups = P::kGroups;
  __shared__ Chunk<P> chunks[2];
  __shared__ alignas(16) float log_sums[2][P::kChunk];
  // Each two are there twice, as the sums of a product start from them.
  __shared__ alignas(16) float deltas[2][2 * P::kChunk];
  const typename P::Tile tile(job);
  if (tile.idle()) return;
  const Patch& patch = tile.patch;
  const int channels = job.heads * P::kWidth, head = tile.head * P::kWidth;
  const float factor = job.scale * kLog2E;
  const T* qkv = static_cast<const T*>(job.qkv) + head;
  const bool busy = tile.first + int(threadIdx.x / 32) * kGroups * 16 < tile.end;

  Fragment keys[kGroups][P::kSlices], values[kGroups][P::kSlices];
  Sums grad_keys[kGroups][P::kSlices] = {}, grad_values[kGroups][P::kSlices] = {};
  MMS_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    const Group<P> group(job, tile, g);
    group.load(keys[g], qkv + kKey * channels, 3 * channels);
    group.load(values[g], qkv + kValue * channels, 3 * channels);
  }

  const auto meet = [&](int stage, int point) {
    Fragment queries[P::kSlices], grads[P::kSlices];
    Fragment queries_by_point[P::kSlices], grads_by_point[P::kSlices];
    chunks[stage].load_by_channel(queries, point, 0);
    chunks[stage].load_by_channel(grads, point, 1);
    chunks[stage].load_by_point(queries_by_point, point, 0);
    chunks[stage].load_by_point(grads_by_point, point, 1);
    const int left = point + column_of(0), right = point + column_of(4);
    const Pack<float, 2> logs[2] = {load_pack<2>(log_sums[stage] + left),
                                    load_pack<2>(log_sums[stage] + right)};
    const Pack<float, 4> starts[2] = {load_pack<4>(deltas[stage] + 2 * left),
                                      load_pack<4>(deltas[stage] + 2 * right)};
    MMS_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      Sums weights = {}, grad_scores;
      MMS_UNROLL
      for (int i = 0; i < 8; ++i) grad_scores[i] = starts[i / 4][i % 4];
      dots<P>(weights, keys[g], queries);
      dots<P>(grad_scores, values[g], grads);
      MMS_UNROLL
      for (int i = 0; i < 8; ++i) {
        weights[i] = P::template power<false>(i, weights[i] * factor - logs[i / 4][i % 2]);
        grad_scores[i] *= weights[i];
      }
      Fragment narrowed;
      narrow<T>(narrowed, weights);
      add_weighted<P>(grad_values[g], narrowed, grads_by_point);
      narrow<T>(narrowed, grad_scores);
      add_weighted<P>(grad_keys[g], narrowed, queries_by_point);
    }
  };

  // Borrowers come first, so that the keys that are not lent can forget them.
  for (bool borrowers = tile.lends();; borrowers = false) {
    const int begin = borrowers ? patch.end : patch.own;
    const int end = borrowers ? patch.borrowers_end : patch.end;
    const auto fetch_numbers = [&](int stage, int first) {
      const int point = threadIdx.x, twice = point / 2 * 4 + point % 2;
      if (point >= P::kChunk) return;
      const bool present = first + point < end;
      const int64_t at = job.in_sums(present ? first + point : first, tile.head);
      copy_number(log_sums[stage] + point, static_cast<const float*>(job.log_sums) + at, present);
      copy_number(deltas[stage] + twice, static_cast<const float*>(job.deltas) + at, present);
      copy_number(deltas[stage] + twice + 2, static_cast<const float*>(job.deltas) + at, present);
    };
    sweep<P>(job, chunks, {qkv, 3 * channels}, {static_cast<const T*>(job.grad) + head, channels},
             begin, end, fetch_numbers, [&](int stage, int first) {
               const int count = busy ? min(P::kChunk, end - first) : 0;
#pragma unroll 1
               for (int point = 0; point < count; point += 16 * P::kStep) {
                 MMS_UNROLL
                 for (int k = 0; k < P::kStep; ++k) meet(stage, point + 16 * k);
               }
             });
    if (!borrowers) break;
    __syncthreads();
    MMS_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      const Group<P> group(job, tile, g);
      MMS_UNROLL
      for (int i = 0; i < 8 * P::kSlices; ++i)
        if (group.places[i / 2 % 2] < patch.first_lent)
          grad_keys[g][i / 8][i % 8] = grad_values[g][i / 8][i % 8] = 0;
    }
  }

  T* grad_qkv = static_cast<T*>(job.grad_qkv) + head;
  MMS_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    const Group<P> group(job, tile, g);
    group.store(grad_qkv + kKey * channels, 3 * channels, grad_keys[g], job.scale, job.scale);
    group.store(grad_qkv + kValue * channels, 3 * channels, grad_values[g], 1, 1);
  }
}

template <class P>
void launch(void (*kernel)(PatchJob), const Context& context, const PatchJob& job) {
  kernel<<<P::Tile::blocks(job), P::kThreads, 0, stream_of(context)>>>(job);
}

template <class T, int kWidth>
void launch_forward(const Context& context, const PatchJob& job) {
  using P = Plan<T, kWidth, 8, 2, 2, 0, 64 / kWidth>;
  launch<P>(attend_kernel<P>, context, job);
}

template <class T, int kWidth>
void launch_backward(const Context& context, const PatchJob& job) {
  using P = Plan<T, kWidth, 8, 32 / kWidth, 2, 0, 2>;
  launch<P>(query_gradient_kernel<P>, context, job);
  launch<P>(key_gradient_kernel<P>, context, job);
}

__global__ void probe_kernel() {}

bool serves(const PatchJob& job) {
  const uintptr_t addresses =
      uintptr_t(job.qkv) | uintptr_t(job.out) | uintptr_t(job.grad) | uintptr_t(job.grad_qkv);
  if (size_of(job.dtype) != 2 || addresses % 16) return false;
  if (job.dtype == DType::Float16) return true;
  cudaFuncAttributes code;
  check(cudaFuncGetAttributes(&code, probe_kernel));
  return code.ptxVersion >= 80;  // code for sm_75 cannot multiply bfloat16
}

}  // namespace

bool attend_on_tensor_cores(const Context& context, const PatchJob& job) {
  if (!serves(job)) return false;
  if (job.dtype == DType::Float16)
    (job.width == 16 ? launch_forward<__half, 16> : launch_forward<__half, 32>)(context, job);
  else
    (job.width == 16 ? launch_forward<__nv_bfloat16, 16>
                     : launch_forward<__nv_bfloat16, 32>)(context, job);
  return true;
}

bool attend_on_tensor_cores_backward(const Context& context, const PatchJob& job) {
  if (!serves(job)) return false;
  if (job.dtype == DType::Float16)
    (job.width == 16 ? launch_backward<__half, 16> : launch_backward<__half, 32>)(context, job);
  else
    (job.width == 16 ? launch_backward<__nv_bfloat16, 16>
                     : launch_backward<__nv_bfloat16, 32>)(context, job);
  return true;
}

}  // namespace mmsparse::cuda
