// A thread takes one head of one patch. Vectors run across a tile of queries, so that a softmax
// needs no sums across lanes.
#include <algorithm>
#include <limits>

#include "common/exponential.h"
#include "patches/patches.h"

namespace mmsparse::MMS_ISA {
namespace {

constexpr int kTile = 16;  // queries at a time. Keys are padded to a multiple of it too
constexpr int kMaxWidth = 32;

// out (rows, columns) = left (rows, depth) @ right (depth, columns), or += with kAdd. `left` has
// the given steps. Both `rows` and `columns` are multiples of kTile.
template <bool kAdd, class T>
void multiply(T* out, const T* left, int64_t row_step, int64_t depth_step, const T* right,
              int64_t rows, int64_t depth, int columns) {
  using S = Simd<T>;
  constexpr int kVectors = std::min(2, kTile / S::kLanes), kRows = 8 / kVectors;
  for (int64_t row = 0; row < rows; row += kRows)
    for (int column = 0; column < columns; column += kVectors * S::kLanes) {
      typename S::Vector sums[kRows][kVectors] = {};
#pragma GCC unroll 4
      for (int64_t i = 0; i < depth; ++i) {
        MMS_UNROLL
        for (int r = 0; r < kRows; ++r) {
          MMS_UNROLL
          for (int v = 0; v < kVectors; ++v)
            sums[r][v] += left[(row + r) * row_step + i * depth_step] *
                          S::load(right + i * columns + column + v * S::kLanes);
        }
      }
      MMS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        MMS_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          T* to = out + (row + r) * columns + column + v * S::kLanes;
          S::store(to, kAdd ? S::load(to) + sums[r][v] : sums[r][v]);
        }
      }
    }
}

// One head of a few points, as (points, width) and as (width, points). Absent points are zeros.
template <class T>
struct Tile {
  T by_point[kTile * kMaxWidth] = {}, by_channel[kMaxWidth * kTile] = {};

  void set(int point, const T* from, int width, T factor) {
    for (int c = 0; c < width; ++c)
      by_point[point * width + c] = by_channel[c * kTile + point] = from[c] * factor;
  }
};

template <class T>
class Worker {
 public:
  Worker(const Context& context, const PatchJob& job, const Patch& patch, int head)
      : job(job), patch(patch), head(head) {
    keys = static_cast<T*>(job.scratch) + thread_index(context) * job.thread_scratch();
    values = keys + padded * width;
    grad_keys = values + padded * width;
    grad_values = grad_keys + padded * width;
    weights = grad_values + padded * width;
    grad_scores = weights + padded * kTile;
    std::fill(keys, weights, T(0));
    for (int64_t key = 0; key < count; ++key)
      if (const int row = row_at(patch.first_key + key); row >= 0) {
        std::copy_n(qkv + job.in_qkv(row, kKey, head), width, keys + key * width);
        std::copy_n(qkv + job.in_qkv(row, kValue, head), width, values + key * width);
      }
  }

  void forward() {
    for (int first = patch.own; first < patch.end; first += kTile) {
      score(first);
      T maxima[kTile], totals[kTile], sums[kMaxWidth * kTile];
      for (int lane = 0; lane < kTile; lane += S::kLanes) {
        Vector most = Vector{} - std::numeric_limits<T>::infinity(), total = {};
        for (int64_t key = 0; key < count; ++key) {
          const Vector score = S::load(weights + key * kTile + lane);
          most = score > most ? score : most;
        }
        for (int64_t key = 0; key < count; ++key) {
          const Vector weight = exponential(S::load(weights + key * kTile + lane) - most);
          S::store(weights + key * kTile + lane, weight);
          total += weight;
        }
        S::store(maxima + lane, most), S::store(totals + lane, total);
      }
      multiply<false>(sums, values, 1, width, weights, width, count, kTile);
      for (int i = 0; i < kTile && first + i < patch.end; ++i) {
        if (log_sums)
          log_sums[job.in_sums(first + i, head)] = T((maxima[i] + std::log(totals[i])) * kLog2E);
        if (const int row = row_at(first + i); row >= 0)
          for (int c = 0; c < width; ++c)
            out[job.in_out(row, head) + c] = sums[c * kTile + i] / totals[i];
      }
    }
  }

  // Adds to the gradients of the keys that the patch borrows, and sets the others.
  void backward() {
    T* grad_qkv = static_cast<T*>(job.grad_qkv);
    for (int first = patch.own; first < patch.end; first += kTile) {
      const Tile<T> queries = score(first);
      Tile<T> grads;
      T logs[kTile] = {}, deltas[kTile] = {}, sums[kMaxWidth * kTile];
      for (int i = 0; i < kTile; ++i)
        if (const int row = row_at(first + i); row >= 0) {
          const T* grad = static_cast<const T*>(job.grad) + job.in_out(row, head);
          grads.set(i, grad, width, 1);
          logs[i] = T(log_sums[job.in_sums(first + i, head)] / kLog2E);
          for (int c = 0; c < width; ++c) deltas[i] += grad[c] * out[job.in_out(row, head) + c];
        }
      multiply<false>(grad_scores, values, width, 1, grads.by_channel, padded, width, kTile);
      for (int lane = 0; lane < kTile; lane += S::kLanes)
        for (int64_t at = lane; at < count * kTile; at += kTile) {
          const Vector weight = exponential(S::load(weights + at) - S::load(logs + lane));
          S::store(weights + at, weight);
          S::store(grad_scores + at, weight * (S::load(grad_scores + at) - S::load(deltas + lane)));
        }
      multiply<true>(grad_values, weights, kTile, 1, grads.by_point, padded, kTile, width);
      multiply<true>(grad_keys, grad_scores, kTile, 1, queries.by_point, padded, kTile, width);
      multiply<false>(sums, keys, 1, width, grad_scores, width, count, kTile);
      for (int i = 0; i < kTile; ++i)
        if (const int row = row_at(first + i); row >= 0)
          for (int c = 0; c < width; ++c)
            grad_qkv[job.in_qkv(row, kQuery, head) + c] = sums[c * kTile + i] * T(job.scale);
    }
    for (int64_t key = 0; key < count; ++key) {
      const int row = row_at(patch.first_key + key);
      const bool borrowed = patch.first_key + key < patch.own;
      if (row < 0) continue;
      for (const Part part : {kKey, kValue}) {
        const T* from = (part == kKey ? grad_keys : grad_values) + key * width;
        T* to = grad_qkv + job.in_qkv(row, part, head);
        for (int c = 0; c < width; ++c) to[c] = borrowed ? to[c] + from[c] : from[c];
      }
    }
  }

 private:
  using S = Simd<T>;
  using Vector = typename S::Vector;

  int row_at(int64_t place) const { return job.patches.row(int(place), patch.end); }

  // Fills `weights` with the scores of the queries from `first` on, and returns those, scaled.
  Tile<T> score(int first) {
    Tile<T> queries;
    for (int i = 0; i < kTile; ++i)
      if (const int row = row_at(first + i); row >= 0)
        queries.set(i, qkv + job.in_qkv(row, kQuery, head), width, T(job.scale));
    multiply<false>(weights, keys, width, 1, queries.by_channel, padded, width, kTile);
    return queries;
  }

  const PatchJob& job;
  const Patch patch;
  const int head, width = job.width;
  const int64_t count = patch.end - patch.first_key, padded = round_up(count, kTile);
  const T* const qkv = static_cast<const T*>(job.qkv);
  T *const out = static_cast<T*>(job.out), *const log_sums = static_cast<T*>(job.log_sums);
  T *keys, *values, *grad_keys, *grad_values;  // (padded, width)
  T *weights, *grad_scores;                    // (padded, kTile)
};

// Calls body(T(), number, patch, head) for the patches in use, after clearing the spare rows of
// `result`, which has `parts` vectors for each row and head.
template <class Body>
void for_each_patch(const Context& context, const PatchJob& job, void* result, int parts,
                    Body body) {
  const Patches& patches = job.patches;
  const int64_t pitch = int64_t(parts) * job.heads * job.width * size_of(job.dtype);
  const int used = patches.start(patches.clouds);
  fill_bytes(context, static_cast<char*>(result) + used * pitch, 0, (patches.rows - used) * pitch);
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    parallel_for(context, int64_t(patches.count()) * job.heads, 1, [&](int64_t item, int64_t) {
      const int number = int(item / job.heads);
      const Patch patch = patches[number];
      if (patch.own < patch.end && !patch.spare) body(zero, number, patch, int(item % job.heads));
    });
  });
}

}  // namespace

void attend_in_patches(const Context& context, const PatchJob& job) {
  for_each_patch(context, job, job.out, 1, [&](auto zero, int, const Patch& patch, int head) {
    Worker<decltype(zero)>(context, job, patch, head).forward();
  });
}

void attend_in_patches_backward(const Context& context, const PatchJob& job) {
  const auto run = [&](auto zero, int number, const Patch& patch, int head) {
    if (patch.first_key < patch.own) return;  // left to the thread of the patch that lends to it
    Worker<decltype(zero)>(context, job, patch, head).backward();
    if (patch.borrowers_end > patch.end)
      Worker<decltype(zero)>(context, job, job.patches[number + 1], head).backward();
  };
  for_each_patch(context, job, job.grad_qkv, 3, run);
}

}  // namespace mmsparse::MMS_ISA
