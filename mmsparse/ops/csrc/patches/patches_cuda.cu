// Patch attention with ordinary arithmetic, for float32 and float64, and for whatever else tensor
// cores cannot serve. A thread has whole points, and all threads read the same point that they
// meet.
#include "patches/tiles.cuh"

namespace mmsparse::cuda {
namespace {

constexpr int kThreads = 128, kChunk = 64;

// Two points a thread halve the reads of shared memory, where registers allow that.
template <class T, int kWidth>
constexpr int kEach = sizeof(T) * kWidth <= 64 ? 2 : 1;
template <class T, int kWidth>
using Tile = PatchTile<kThreads * kEach<T, kWidth>>;

template <class T, int N>
__device__ __forceinline__ T dot(const Pack<T, N>& a, const Pack<T, N>& b) {
  T sum = a[0] * b[0];
  MMS_UNROLL
  for (int c = 1; c < N; ++c) sum += a[c] * b[c];
  return sum;
}

template <class T, int N>
__device__ __forceinline__ void add_scaled(Pack<T, N>& sums, T factor, const Pack<T, N>& vector) {
  MMS_UNROLL
  for (int c = 0; c < N; ++c) sums[c] += factor * vector[c];
}

// Zeros if `at` is negative, as it is for a row of -1.
template <class T, int N>
__device__ __forceinline__ Pack<T, N> read(const PatchJob& job, const void* data, int64_t at) {
  Pack<T, N> vector = {};
  if (at < 0) return vector;
  MMS_UNROLL
  for (int c = 0; c < N; ++c) vector[c] = load_as<T>(data, job.dtype, at + c);
  return vector;
}

template <class T, int N>
__device__ __forceinline__ void write(const PatchJob& job, void* data, int64_t at,
                                      const Pack<T, N>& vector, T factor) {
  if (at < 0) return;
  MMS_UNROLL
  for (int c = 0; c < N; ++c) store_as(data, job.dtype, at + c, vector[c] * factor);
}

// Keys and values, or with kOfQueries, queries and the gradients of their results.
template <class T, int kWidth, bool kOfQueries>
struct Chunk {
  Pack<T, kWidth> vectors[kChunk][2];
  T log_sums[kChunk], deltas[kChunk];

  // Calls body(count) with each chunk of the places from `begin` to `end` in place.
  template <class Body>
  __device__ __forceinline__ void sweep(const PatchJob& job, int head, int begin, int end,
                                        Body body) {
    static_assert(kThreads == 2 * kChunk);
    const int point = threadIdx.x / 2, second = threadIdx.x % 2;
    for (int first = begin; first < end; first += kChunk) {
      const int row = job.patches.row(first + point, end);
      const bool of_grad = kOfQueries && second;
      const int64_t at = of_grad ? job.in_out(row, head)
                                 : job.in_qkv(row, kOfQueries ? kQuery : kKey + second, head);
      const auto vector = read<T, kWidth>(job, of_grad ? job.grad : job.qkv, at);
      __syncthreads();
      vectors[point][second] = vector;
      if (kOfQueries && first + point < end)
        (second ? deltas : log_sums)[point] = static_cast<const T*>(
            second ? job.scratch : job.log_sums)[job.in_sums(first + point, head)];
      __syncthreads();
      body(min(kChunk, end - first));
    }
  }
};

template <class T, int kWidth>
__global__ __launch_bounds__(kThreads) void attend_kernel(const PatchJob job) {
  constexpr int kOwn = kEach<T, kWidth>, kBatch = 8;
  __shared__ Chunk<T, kWidth, false> chunk;
  const Tile<T, kWidth> tile(job);
  if (tile.idle()) return tile.clear_if_spare(job, job.out, 1);
  const T factor = job.scale * kLog2E;
  Pack<T, kWidth> queries[kOwn], sums[kOwn] = {};
  T most[kOwn], totals[kOwn] = {};
  MMS_UNROLL
  for (int i = 0; i < kOwn; ++i) {
    const int row = job.patches.row(tile.first + i * kThreads + threadIdx.x, tile.end);
    queries[i] = read<T, kWidth>(job, job.qkv, job.in_qkv(row, kQuery, tile.head));
    most[i] = -INFINITY;
  }
  chunk.sweep(job, tile.head, tile.patch.first_key, tile.patch.end, [&](int count) {
    for (int first = 0; first < count; first += kBatch) {
      T scores[kOwn][kBatch];
      MMS_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        const auto key = chunk.vectors[first + j][0];
        MMS_UNROLL
        for (int i = 0; i < kOwn; ++i)
          scores[i][j] = first + j < count ? dot(queries[i], key) * factor : -INFINITY;
      }
      MMS_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        T raised = most[i];
        MMS_UNROLL
        for (int j = 0; j < kBatch; ++j) raised = max(raised, scores[i][j]);
        const T shrink = exp2(most[i] - raised);
        most[i] = raised, totals[i] *= shrink;
        MMS_UNROLL
        for (int c = 0; c < kWidth; ++c) sums[i][c] *= shrink;
      }
      MMS_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        const auto value = chunk.vectors[first + j][1];
        MMS_UNROLL
        for (int i = 0; i < kOwn; ++i) {
          const T weight = exp2(scores[i][j] - most[i]);
          totals[i] += weight;
          add_scaled(sums[i], weight, value);
        }
      }
    }
  });
  MMS_UNROLL
  for (int i = 0; i < kOwn; ++i) {
    const int place = tile.first + i * kThreads + threadIdx.x;
    write(job, job.out, job.in_out(job.patches.row(place, tile.end), tile.head), sums[i],
          1 / totals[i]);
    if (job.log_sums && place < tile.end)
      static_cast<T*>(job.log_sums)[job.in_sums(place, tile.head)] = most[i] + log2(totals[i]);
  }
}

// The backward pass sweeps once for queries and once for keys, and so needs no atomic sums. The
// first sweep leaves each point's <grad, out> in the scratch, which is laid out like `log_sums`.
template <class T, int kWidth>
__global__ __launch_bounds__(kThreads) void query_gradient_kernel(const PatchJob job) {
  constexpr int kOwn = kEach<T, kWidth>;
  __shared__ Chunk<T, kWidth, false> chunk;
  const Tile<T, kWidth> tile(job);
  if (tile.idle()) return tile.clear_if_spare(job, job.grad_qkv, 3);
  const T factor = job.scale * kLog2E;
  Pack<T, kWidth> queries[kOwn], grads[kOwn], sums[kOwn] = {};
  T log_sums[kOwn] = {}, deltas[kOwn];
  int rows[kOwn];
  MMS_UNROLL
  for (int i = 0; i < kOwn; ++i) {
    const int place = tile.first + i * kThreads + threadIdx.x;
    rows[i] = job.patches.row(place, tile.end);
    queries[i] = read<T, kWidth>(job, job.qkv, job.in_qkv(rows[i], kQuery, tile.head));
    grads[i] = read<T, kWidth>(job, job.grad, job.in_out(rows[i], tile.head));
    deltas[i] = dot(grads[i], read<T, kWidth>(job, job.out, job.in_out(rows[i], tile.head)));
    if (place >= tile.end) continue;
    log_sums[i] = static_cast<const T*>(job.log_sums)[job.in_sums(place, tile.head)];
    static_cast<T*>(job.scratch)[job.in_sums(place, tile.head)] = deltas[i];
  }
  chunk.sweep(job, tile.head, tile.patch.first_key, tile.patch.end, [&](int count) {
#pragma unroll 2
    for (int j = 0; j < count; ++j) {
      const auto key = chunk.vectors[j][0], value = chunk.vectors[j][1];
      MMS_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        const T weight = exp2(dot(queries[i], key) * factor - log_sums[i]);
        add_scaled(sums[i], weight * (dot(grads[i], value) - deltas[i]), key);
      }
    }
  });
  MMS_UNROLL
  for (int i = 0; i < kOwn; ++i)
    write(job, job.grad_qkv, job.in_qkv(rows[i], kQuery, tile.head), sums[i], T(job.scale));
}

template <class T, int kWidth>
__global__ __launch_bounds__(kThreads) void key_gradient_kernel(const PatchJob job) {
  constexpr int kOwn = kEach<T, kWidth>;
  __shared__ Chunk<T, kWidth, true> chunk;
  const Tile<T, kWidth> tile(job);
  if (tile.idle()) return;
  const Patch& patch = tile.patch;
  const T factor = job.scale * kLog2E;
  Pack<T, kWidth> keys[kOwn], values[kOwn], grad_keys[kOwn] = {}, grad_values[kOwn] = {};
  int rows[kOwn];
  MMS_UNROLL
  for (int i = 0; i < kOwn; ++i) {
    rows[i] = job.patches.row(tile.first + i * kThreads + threadIdx.x, tile.end);
    keys[i] = read<T, kWidth>(job, job.qkv, job.in_qkv(rows[i], kKey, tile.head));
    values[i] = read<T, kWidth>(job, job.qkv, job.in_qkv(rows[i], kValue, tile.head));
  }
  const auto meet = [&](int count) {
    for (int j = 0; j < count; ++j) {
      const auto query = chunk.vectors[j][0], grad = chunk.vectors[j][1];
      MMS_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        const T weight = exp2(dot(query, keys[i]) * factor - chunk.log_sums[j]);
        add_scaled(grad_values[i], weight, grad);
        add_scaled(grad_keys[i], weight * (dot(grad, values[i]) - chunk.deltas[j]), query);
      }
    }
  };
  // Borrowers come first, so that the keys that are not lent can forget them.
  if (patch.borrowers_end > patch.end && tile.end > patch.first_lent) {
    chunk.sweep(job, tile.head, patch.end, patch.borrowers_end, meet);
    MMS_UNROLL
    for (int i = 0; i < kOwn; ++i)
      if (int(tile.first + i * kThreads + threadIdx.x) < patch.first_lent)
        grad_keys[i] = grad_values[i] = {};
  }
  chunk.sweep(job, tile.head, patch.own, patch.end, meet);
  MMS_UNROLL
  for (int i = 0; i < kOwn; ++i) {
    write(job, job.grad_qkv, job.in_qkv(rows[i], kKey, tile.head), grad_keys[i], T(job.scale));
    write(job, job.grad_qkv, job.in_qkv(rows[i], kValue, tile.head), grad_values[i], T(1));
  }
}

template <class T, int kWidth>
void launch(const Context& context, const PatchJob& job, bool backward) {
  const unsigned blocks = Tile<T, kWidth>::blocks(job);
  const cudaStream_t stream = stream_of(context);
  if (!backward) return attend_kernel<T, kWidth><<<blocks, kThreads, 0, stream>>>(job);
  query_gradient_kernel<T, kWidth><<<blocks, kThreads, 0, stream>>>(job);
  key_gradient_kernel<T, kWidth><<<blocks, kThreads, 0, stream>>>(job);
}

void launch_plain(const Context& context, const PatchJob& job, bool backward) {
  if (job.dtype == DType::Float64)
    (job.width == 16 ? launch<double, 16> : launch<double, 32>)(context, job, backward);
  else
    (job.width == 16 ? launch<float, 16> : launch<float, 32>)(context, job, backward);
}

__global__ void probe_kernel() {}

bool tensor_cores_serve(const PatchJob& job) {
  const uintptr_t addresses =
      uintptr_t(job.qkv) | uintptr_t(job.out) | uintptr_t(job.grad) | uintptr_t(job.grad_qkv);
  if (size_of(job.dtype) != 2 || addresses % 16) return false;
  if (job.dtype == DType::Float16) return true;
  cudaFuncAttributes code;
  check(cudaFuncGetAttributes(&code, probe_kernel));
  return code.ptxVersion >= 80;  // code for sm_75 cannot multiply bfloat16
}

}  // namespace

void attend_in_patches(const Context& context, const PatchJob& job) {
  if (tensor_cores_serve(job)) return attend_on_tensor_cores(context, job);
  launch_plain(context, job, false);
}

int64_t backward_scratch_bytes(const Context& context, const PatchJob& job) {
  if (tensor_cores_serve(job)) return tensor_core_scratch_bytes(context, job);
  return job.in_sums(0, job.heads) * size_of(accumulator_of(job.dtype));
}

void attend_in_patches_backward(const Context& context, const PatchJob& job) {
  if (tensor_cores_serve(job)) return attend_on_tensor_cores_backward(context, job);
  launch_plain(context, job, true);
}

}  // namespace mmsparse::cuda
