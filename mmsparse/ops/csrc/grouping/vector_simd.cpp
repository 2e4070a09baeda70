// The steps of vector attention. Vectors are as wide as the count of groups allows, so that a
// vector of weights serves every repeat of the groups along the channels.
#pragma GCC optimize("O2")  // the vectors are explicit, and O3 only doubles the time to compile

#include <algorithm>
#include <limits>

#include "common/exponential.h"
#include "grouping/jobs.h"

namespace mmsparse::MMS_ISA {
#ifdef __AVX512F__
// Groups seldom fill 16 lanes, and memory sets the pace, so one build serves both.
void subtract_rows(const Context& context, const SubtractJob& job) {
  avx2::subtract_rows(context, job);
}
void scatter_rows(const Context& context, const NeighbourJob& job, const void* rows, void* sums) {
  avx2::scatter_rows(context, job, rows, sums);
}
void aggregate(const Context& context, const AggregateJob& job) { avx2::aggregate(context, job); }
void aggregate_backward(const Context& context, const AggregateJob& job) {
  avx2::aggregate_backward(context, job);
}
#else
namespace {

template <class T, int W>
struct Aggregation {
  using Vector = typename Simd<T, W>::Vector;
  using Value = T;

  const AggregateJob job;

  static MMS_INLINE Vector load(const void* data, int64_t at) {
    return Simd<T, W>::load(static_cast<const T*>(data) + at);
  }
  static MMS_INLINE void store(void* data, int64_t at, Vector vector) {
    Simd<T, W>::store(static_cast<T*>(data) + at, vector);
  }
  MMS_INLINE int64_t peak_at(int64_t query, int g) const { return query * job.groups + g; }
  MMS_INLINE int64_t scale_at(int64_t query, int g) const {
    return peak_at(job.queries + query, g);
  }
  MMS_INLINE Vector weight(int64_t query, int64_t edge, int g) const {
    const Vector given = load(job.weight, edge * job.groups + g);
    if (!job.softmax) return given;
    return exponential(given - load(job.statistics, peak_at(query, g))) *
           load(job.statistics, scale_at(query, g));
  }
  MMS_INLINE Vector message(int64_t edge, int source, int c) const {
    const Vector position = load(job.position, edge * job.channels + c);
    if (!in_range(source, job.sources)) return position;
    return position + load(job.source, int64_t(source) * job.channels + c);
  }
  MMS_INLINE void prefetch(const void* rows, int64_t row, int width) const {
    for (int c = 0; c < width; c += 64 / sizeof(T))
      __builtin_prefetch(static_cast<const T*>(rows) + row * width + c);
  }
  MMS_INLINE void prefetch_after(int64_t edge) const {
    const int64_t later = std::min(edge + 12, int64_t(job.queries) * job.fan - 1);
    prefetch(job.position, later, job.channels);
    if (in_range(job.idx[later], job.sources)) prefetch(job.source, job.idx[later], job.channels);
  }

  void forward(int64_t query) const {
    const int64_t first = query * job.fan, end = first + job.fan, row = query * job.channels;
    std::fill_n(static_cast<T*>(job.out) + row, job.channels, T(0));
    for (int g = 0; g < job.groups; g += W) {
      Vector peak = Vector{} - std::numeric_limits<T>::infinity(), total = {};
      for (int64_t edge = first; job.softmax && edge < end; ++edge) {
        const Vector given = load(job.weight, edge * job.groups + g);
        peak = given > peak ? given : peak;
      }
      for (int64_t edge = first; edge < end; ++edge) {
        if (!g) prefetch_after(edge);
        Vector w = load(job.weight, edge * job.groups + g);
        if (job.softmax) total += w = exponential(w - peak);
        const int source = job.idx[edge];
        for (int c = g; c < job.channels; c += job.groups)
          store(job.out, row + c, load(job.out, row + c) + w * message(edge, source, c));
      }
      if (!job.softmax) continue;
      const Vector scale = job.fan ? 1 / total : total;
      store(job.statistics, peak_at(query, g), peak);
      store(job.statistics, scale_at(query, g), scale);
      for (int c = g; c < job.channels; c += job.groups)
        store(job.out, row + c, load(job.out, row + c) * scale);
    }
  }

  void edge_gradients(int64_t query) const {
    const int64_t first = query * job.fan, end = first + job.fan, row = query * job.channels;
    for (int g = 0; g < job.groups; g += W) {
      Vector mean = {};
      for (int64_t edge = first; edge < end; ++edge) {
        if (!g) prefetch_after(edge);
        const Vector w = weight(query, edge, g);
        const int source = job.idx[edge];
        Vector dot = {};
        for (int c = g; c < job.channels; c += job.groups) {
          const Vector grad = load(job.out, row + c);
          dot += grad * message(edge, source, c);
          if (job.grad_position) store(job.grad_position, edge * job.channels + c, grad * w);
        }
        mean += w * dot;
        if (job.grad_weight) store(job.grad_weight, edge * job.groups + g, dot);
      }
      for (int64_t edge = first; job.softmax && job.grad_weight && edge < end; ++edge) {
        const int64_t at = edge * job.groups + g;
        store(job.grad_weight, at, weight(query, edge, g) * (load(job.grad_weight, at) - mean));
      }
    }
  }

  MMS_INLINE void add_to_source(int64_t query, int64_t edge, int64_t source) const {
    for (int g = 0; g < job.groups; g += W) {
      const Vector w = weight(query, edge, g);
      for (int c = g; c < job.channels; c += job.groups) {
        const int64_t at = source * job.channels + c;
        store(job.grad_source, at,
              load(job.grad_source, at) + w * load(job.out, query * job.channels + c));
      }
    }
  }
};

// Calls body(Aggregation) with the job's type and the widest vectors that suit it.
template <class Body>
void dispatch(const AggregateJob& job, Body body) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kWide = sizeof(T) == 4 ? Simd<T>::kLanes : 2, kHalf = std::max(2, kWide / 2);
    const int sizes = job.groups | job.channels;
    if (sizes % kWide == 0) return body(Aggregation<T, kWide>{job});
    if (sizes % kHalf == 0) return body(Aggregation<T, kHalf>{job});
    if (sizes % 2 == 0) return body(Aggregation<T, 2>{job});
    body(Aggregation<T, 1>{job});
  });
}

// Both loops below hand each thread a copy of `body`, since a copy cannot alias the output.
template <class Body>
void for_each_query(const Context& context, const NeighbourJob& job, const Body& shared_body) {
  const int64_t grain = ceil_div(1 << 16, (job.fan + int64_t(1)) * job.channels);
  parallel_for(context, job.queries, grain, [&](int64_t begin, int64_t end) {
    const Body body = shared_body;
    for (int64_t query = begin; query < end; ++query) body(query);
  });
}

// Clears `sums` (sources, channels), then calls body(query, edge, source) to add each edge. A
// thread owns a range of sources and picks its edges out of all: nothing is sorted, memory is read
// forwards, and a sum's order does not depend on the threads.
template <class T, class Body>
void add_up_edges(const Context& context, const NeighbourJob& shared_job, T* sums,
                  const Body& shared_body) {
  const int64_t work = int64_t(shared_job.queries) * shared_job.fan * shared_job.channels;
  const int64_t share = ceil_div(shared_job.sources, work < 1 << 16 ? 1 : context.threads);
  parallel_for(context, shared_job.sources, share, [&](unsigned begin, unsigned end) {
    const NeighbourJob job = shared_job;
    const Body body = shared_body;
    std::fill_n(sums + int64_t(begin) * job.channels, int64_t(end - begin) * job.channels, T(0));
    for (int query = 0, edge = 0; query < job.queries; ++query)
      for (int t = 0; t < job.fan; ++t, ++edge)
        if (job.idx[edge] - begin < end - begin) body(query, edge, job.idx[edge]);
  });
}

template <class T>
MMS_INLINE void subtract_row(const SubtractJob& job, int64_t query, int64_t edge) {
  constexpr int kLanes = Simd<T>::kLanes;
  const int channels = job.channels, source = job.idx[edge];
  const T* own = job.subtracts ? static_cast<const T*>(job.own) + query * channels : nullptr;
  T* out = static_cast<T*>(job.out) + edge * channels;
  if (!in_range(source, job.sources)) {
    own ? std::copy_n(own, channels, out) : std::fill_n(out, channels, T(0));
    return;
  }
  const T* found = static_cast<const T*>(job.source) + int64_t(source) * channels;
  if (channels < kLanes) {
    for (int c = 0; c < channels; ++c) out[c] = own ? own[c] - found[c] : found[c];
    return;
  }
  for (int next = 0; next < channels; next += kLanes) {
    const int c = std::min(next, channels - kLanes);  // the last vector overlaps the one before
    const auto vector = Simd<T>::load(found + c);
    Simd<T>::store(out + c, own ? Simd<T>::load(own + c) - vector : vector);
  }
}

}  // namespace

void subtract_rows(const Context& context, const SubtractJob& job) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    for_each_query(context, job, [job](int64_t query) {
      for (int t = 0; t < job.fan; ++t)
        subtract_row<decltype(zero)>(job, query, query * job.fan + t);
    });
  });
}

void scatter_rows(const Context& context, const NeighbourJob& job, const void* rows, void* sums) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    const int channels = job.channels;
    add_up_edges(context, job, static_cast<T*>(sums), [=](int, int64_t edge, int64_t source) {
      const T* row = static_cast<const T*>(rows) + edge * channels;
      T* sum = static_cast<T*>(sums) + source * channels;
#pragma omp simd
      for (int c = 0; c < channels; ++c) sum[c] += row[c];
    });
  });
}

void aggregate(const Context& context, const AggregateJob& job) {
  dispatch(job, [&](auto op) {
    for_each_query(context, job, [op](int64_t query) { op.forward(query); });
  });
}

void aggregate_backward(const Context& context, const AggregateJob& job) {
  dispatch(job, [&](auto op) {
    if (job.grad_position || job.grad_weight)
      for_each_query(context, job, [op](int64_t query) { op.edge_gradients(query); });
    if (job.grad_source)
      add_up_edges(
          context, job, static_cast<typename decltype(op)::Value*>(job.grad_source),
          [op](int query, int edge, int source) { op.add_to_source(query, edge, source); });
  });
}

#endif
}  // namespace mmsparse::MMS_ISA
