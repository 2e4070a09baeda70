// Threads, memory access and type dispatch for CPU kernels.
#pragma once

#include <atomic>
#include <cstring>
#include <vector>

#include "common/affine.h"
#include "common/context.h"

namespace mmsparse {

inline thread_local int own_run = 0;  // of the parallel_for that this thread last worked in

// Calls body(begin, end) on consecutive pieces of `grain` items. The pieces do not depend on the
// thread count, so neither do results. `body` must not throw.
//
// Each thread starts on a run of pieces of its own, and then helps with the others'. So from one
// loop to the next, and in torch's loops, it mostly meets the rows that are in its own cache.
template <class Body>
void parallel_for(const Context& context, int64_t count, int64_t grain, Body body) {
  const int64_t pieces = ceil_div(count, grain);
  const auto piece = [&](int64_t i) { body(i * grain, i + 1 < pieces ? (i + 1) * grain : count); };
  if (context.threads == 1 || pieces < 2) {  // forked workers must stay out of OpenMP
    for (int64_t i = 0; i < pieces; ++i) piece(i);
    return;
  }
  struct alignas(64) Run {
    std::atomic<int64_t> taken{0};
  };
  const int threads = context.threads;
  std::vector<Run> runs(threads);
  auto work = [&](int thread) {
    own_run = thread;
    for (int turn = 0; turn < threads; ++turn) {
      const int run = (thread + turn) % threads;
      const int64_t first = pieces * run / threads, length = pieces * (run + 1) / threads - first;
      std::atomic<int64_t>& taken = runs[run].taken;
      for (int64_t i; taken < length && (i = taken++) < length;) piece(first + i);
    }
  };
  context.pool(
      threads, [](void* work_, int thread) { (*static_cast<decltype(work)*>(work_))(thread); },
      &work);
}

// Which thread of a parallel_for this is, for picking its share of scratch memory.
inline int thread_index(const Context& context) { return own_run % context.threads; }

inline void fill_bytes(const Context& context, void* data, int value, int64_t bytes) {
  parallel_for(context, bytes, 1 << 18, [&](int64_t begin, int64_t end) {
    std::memset(static_cast<char*>(data) + begin, value, end - begin);
  });
}

template <class T>
MMS_INLINE void prefetch_row(const T* row, int channels) {
  for (int i = 0; i < channels; i += 64 / sizeof(T)) __builtin_prefetch(row + i);
}

// Calls body(T()) with float or double.
template <class Body>
void dispatch_cpu_floating(DType dtype, Body body) {
  dtype == DType::Float64 ? body(double()) : body(float());
}

template <class T>
void write_channel(const ChannelVector& vector, int64_t channel, T value) {
  if (vector.dtype == DType::Float64) static_cast<double*>(vector.data)[channel] = double(value);
  if (vector.dtype == DType::Float32) static_cast<float*>(vector.data)[channel] = float(value);
}

template <class T>
T read_channel(const ChannelVector& vector, int64_t channel, T otherwise) {
  if (!vector.data) return otherwise;
  if (vector.dtype == DType::Float64) return T(static_cast<const double*>(vector.data)[channel]);
  return T(static_cast<const float*>(vector.data)[channel]);
}

}  // namespace mmsparse
