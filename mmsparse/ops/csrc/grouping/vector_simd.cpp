// The steps of vector attention. Vectors are as wide as the count of groups allows, so that a
// vector of weights serves every repeat of the groups along the channels.
#include <algorithm>
#include <cmath>
#include <limits>

#include "common/simd.h"
#include "grouping/jobs.h"

namespace mmsparse::MMS_ISA {
namespace {

template <class T, int W>
struct Lanes {
  typedef T Vector __attribute__((vector_size(W * sizeof(T))));

  static MMS_INLINE Vector load(const void* data, int64_t at) {
    Vector vector;
    std::memcpy(&vector, static_cast<const T*>(data) + at, sizeof vector);
    return vector;
  }
  static MMS_INLINE void store(void* data, int64_t at, Vector vector) {
    std::memcpy(static_cast<T*>(data) + at, &vector, sizeof vector);
  }

  // For x <= 0, or NaN.
  static MMS_INLINE Vector exp(Vector x) {
    if constexpr (std::is_same_v<T, float>) {
      using Bits = decltype(x < x);
      constexpr float kRounder = 12582912.f;  // adding 1.5 * 2^23 leaves an integer in the low bits
      const Vector shifted = x * 1.44269504f + kRounder, power = shifted - kRounder;
      const Vector r = x - power * 0.693359375f + power * 2.12194440e-4f;
      Vector series = r * (1.f / 5040) + 1.f / 720;
      for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
        series = series * r + term;
      const Vector scale = Vector((((Bits(shifted) & 255) + 127) & 255) << 23);
      return x < -87.f ? Vector{} : series * scale;
    } else {
      for (int lane = 0; lane < W; ++lane) x[lane] = std::exp(x[lane]);
      return x;
    }
  }
};

template <class T, int W>
struct Aggregation : Lanes<T, W> {
  using Lanes<T, W>::load, Lanes<T, W>::store, Lanes<T, W>::exp;
  using Vector = typename Lanes<T, W>::Vector;

  const AggregateJob job;  // a copy cannot alias the output

  MMS_INLINE int64_t peak_at(int64_t query, int g) const { return query * job.groups + g; }
  MMS_INLINE int64_t scale_at(int64_t query, int g) const {
    return peak_at(job.queries + query, g);
  }
  MMS_INLINE Vector weight(int64_t query, int64_t edge, int g) const {
    const Vector given = load(job.weight, edge * job.groups + g);
    if (!job.softmax) return given;
    return exp(given - load(job.statistics, peak_at(query, g))) *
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
        if (job.softmax) total += w = exp(w - peak);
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

  void source_gradient(int64_t source) const {
    const int64_t row = source * job.channels;
    std::fill_n(static_cast<T*>(job.grad_source) + row, job.channels, T(0));
    const int end = job.edges.starts[source + 1];
    for (int position = job.edges.starts[source]; position < end; ++position) {
      const int edge = job.edges.order[position], query = edge / job.fan;
      const int later = job.edges.order[std::min(position + 12, job.edges.members - 1)];
      prefetch(job.weight, later, job.groups);
      prefetch(job.out, later / job.fan, job.channels);
      for (int g = 0; g < job.groups; g += W) {
        const Vector w = weight(query, edge, g);
        for (int c = g; c < job.channels; c += job.groups)
          store(job.grad_source, row + c,
                load(job.grad_source, row + c) +
                    w * load(job.out, int64_t(query) * job.channels + c));
      }
    }
  }
};

// Calls body(aggregation, row) for `rows` rows.
template <class Body>
void for_each_row(const Context& context, const AggregateJob& job, int rows, Body body) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kWide = std::min(8, Simd<T>::kLanes), kHalf = kWide / 2;
    const int64_t grain = ceil_div(1 << 16, (job.fan + int64_t(1)) * job.channels);
    parallel_for(context, rows, grain, [&](int begin, int end) {
      const auto run = [&](auto aggregation) {
        for (int row = begin; row < end; ++row) body(aggregation, row);
      };
      const int sizes = job.groups | job.channels;
      if (sizes % kWide == 0) return run(Aggregation<T, kWide>{{}, job});
      if (sizes % kHalf == 0) return run(Aggregation<T, kHalf>{{}, job});
      if (sizes % 2 == 0) return run(Aggregation<T, 2>{{}, job});
      run(Aggregation<T, 1>{{}, job});
    });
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

void subtract_rows(const Context& context, const SubtractJob& shared_job) {
  const int64_t grain = ceil_div(1 << 16, int64_t(shared_job.fan) * shared_job.channels);
  dispatch_cpu_floating(shared_job.dtype, [&](auto zero) {
    parallel_for(context, shared_job.queries, grain, [&](int64_t begin, int64_t end) {
      const SubtractJob job = shared_job;
      for (int64_t query = begin; query < end; ++query)
        for (int t = 0; t < job.fan; ++t)
          subtract_row<decltype(zero)>(job, query, query * job.fan + t);
    });
  });
}

void aggregate(const Context& context, const AggregateJob& job) {
  for_each_row(context, job, job.queries, [](const auto& op, int row) { op.forward(row); });
}

void aggregate_backward(const Context& context, const AggregateJob& job) {
  if (job.grad_position || job.grad_weight)
    for_each_row(context, job, job.queries,
                 [](const auto& op, int row) { op.edge_gradients(row); });
  if (job.grad_source)
    for_each_row(context, job, job.sources,
                 [](const auto& op, int row) { op.source_gradient(row); });
}

}  // namespace mmsparse::MMS_ISA
