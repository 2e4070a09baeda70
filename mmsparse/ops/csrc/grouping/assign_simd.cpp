// Forward goes by edge. Backward goes by point, whose matrix and its gradient then stay in cache.
#include "grouping/jobs.h"
#include "grouping/tile.h"

namespace mmsparse::MMS_ISA {
namespace {

// Channels [first, first + N vectors) of one edge, of which `width` exist.
template <int N, class T, class Vector = typename Tile<T>::Vector>
MMS_INLINE void mix(const AssignJob& job, int edge, int first, int width, Vector (&sums)[N]) {
  constexpr int kSide = Tile<T>::kSide;
  for (Vector& sum : sums) sum = Vector{};
  const int64_t source = job.source_of(edge), centre = job.centre_of(edge);
  if (source < 0) return;
  const T* scores = static_cast<const T*>(job.scores) + int64_t(edge) * job.matrices;
  for (int m = 0; m < job.matrices; ++m) {
    const T* own = static_cast<const T*>(job.points) + (source * job.matrices + m) * job.channels;
    const T* other = static_cast<const T*>(job.centre_points) +
                     (std::max<int64_t>(centre, 0) * job.matrices + m) * job.channels;
    MMS_UNROLL
    for (int n = 0; n < N; ++n) {
      const int at = first + n * kSide, count = N > 1 ? kSide : width;
      Vector offset = Tile<T>::load(own + at, count);
      if (centre >= 0) offset -= Tile<T>::load(other + at, count);
      sums[n] += scores[m] * offset;
    }
  }
}

template <int N, class T>
void mix_edges(const AssignJob& job, int cloud, int begin, int first) {
  constexpr int kSide = Tile<T>::kSide;
  const int length = job.centres * job.fan, count = std::min(kSide, length - begin);
  Tile<T> tiles[N] = {};
  for (int i = 0; i < count; ++i) {
    typename Tile<T>::Vector sums[N];
    mix<N, T>(job, cloud * length + begin + i, first, job.channels - first, sums);
    for (int n = 0; n < N; ++n) tiles[n].rows[i] = sums[n];
  }
  for (int n = 0; n < N; ++n, first += kSide)
    tiles[n].store_transposed(
        static_cast<T*>(job.out) + (int64_t(cloud) * job.channels + first) * length + begin, length,
        job.channels - first, count);
}

// Adds one edge's share to the gradient of `matrix`, and the matrix's share to that of the scores.
template <class T>
MMS_INLINE void visit(const AssignJob& job, int64_t edge, T sign, const T* matrix, T* grad_matrix) {
  using Vector = typename Tile<T>::Vector;
  constexpr int kSide = Tile<T>::kSide;
  const int channels = job.channels;
  const T* grad = static_cast<const T*>(job.grad_rows) + edge * job.pitch;
  const T* scores = static_cast<const T*>(job.scores) + edge * job.matrices;
  for (int m = 0; grad_matrix && m < job.matrices; ++m, grad_matrix += channels) {
    const T score = sign * scores[m];
    int c = 0;
    for (; c + kSide <= channels; c += kSide)
      Simd<T>::store(grad_matrix + c,
                     Simd<T>::load(grad_matrix + c) + score * Simd<T>::load(grad + c));
    for (; c < channels; ++c) grad_matrix[c] += score * grad[c];
  }
  for (int first = 0; job.grad_scores && first < job.matrices; first += kSide) {
    const int count = job.matrices - first;
    const T* rows = matrix + int64_t(first) * channels;
    Tile<T> products = {};
    int c = 0;
    for (; c + kSide <= channels; c += kSide) {
      const Vector given = Simd<T>::load(grad + c);
      MMS_UNROLL
      for (int i = 0; i < kSide; ++i)
        if (i < count) products.rows[i] += given * Simd<T>::load(rows + i * channels + c);
    }
    products.transpose();
    Vector dots = {};
    for (const Vector& part : products.rows) dots += part;
    for (; c < channels; ++c)
      for (int i = 0; i < std::min(count, kSide); ++i) dots[i] += grad[c] * rows[i * channels + c];
    T* to = static_cast<T*>(job.grad_scores) + edge * job.matrices + first;
    Tile<T>::store(to, Tile<T>::load(to, count) + sign * dots, count);
  }
}

// The gradient of point_features, or of center_features, whose members stand for `fan` edges each.
template <class T>
void visit_points(const Context& context, const AssignJob& shared_job, bool centres) {
  const int points = shared_job.batch * shared_job.sources;
  parallel_for(context, points, 64, [&](int begin, int end) {
    const AssignJob job = shared_job;  // a copy cannot alias the output
    const int64_t size = int64_t(job.matrices) * job.channels;
    const T* matrices = static_cast<const T*>(centres ? job.centre_points : job.points);
    T* grads = static_cast<T*>(centres ? job.grad_centres : job.grad_points);
    const int* starts = job.grouping.starts + (centres ? points : 0);
    for (int point = begin; point < end; ++point) {
      T* grad = grads ? grads + point * size : nullptr;
      if (grad) std::fill_n(grad, size, T(0));
      for (int position = starts[point]; position < starts[point + 1]; ++position) {
        const int member = job.grouping.order[position];
        if (!centres && position + 4 < job.grouping.members) {
          const int64_t later = job.grouping.order[position + 4];
          for (int c = 0; c < job.channels; c += 64 / sizeof(T))
            __builtin_prefetch(static_cast<const T*>(job.grad_rows) + later * job.pitch + c);
          __builtin_prefetch(static_cast<const T*>(job.scores) + later * job.matrices);
          if (job.grad_scores)
            __builtin_prefetch(static_cast<T*>(job.grad_scores) + later * job.matrices);
        }
        const int first = centres ? (member - job.edges()) * job.fan : member;
        for (int edge = first; edge < first + (centres ? job.fan : 1); ++edge)
          if (job.grouping.ids[edge] >= 0)
            visit<T>(job, edge, centres ? -1 : 1, matrices + point * size, grad);
      }
    }
  });
}

}  // namespace

void assign_scores(const Context& context, const AssignJob& job) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kSide = Tile<T>::kSide;
    const int64_t tiles = ceil_div(job.centres * job.fan, kSide);
    parallel_for(context, job.batch * tiles, 16, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int cloud = task / tiles, edge = task % tiles * kSide;
        int c = 0;
        for (; c + 4 * kSide <= job.channels; c += 4 * kSide) mix_edges<4, T>(job, cloud, edge, c);
        for (; c < job.channels; c += kSide) mix_edges<1, T>(job, cloud, edge, c);
      }
    });
  });
}

void assign_segments(const Context& context, const AssignJob& job, int* ids) {
  parallel_for(context, job.grouping.members, 1 << 14, [&](int begin, int end) {
    for (int member = begin; member < end; ++member) ids[member] = job.segment_of(member);
  });
}

void assign_scores_backward(const Context& context, const AssignJob& job) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (job.grad_scores)
      fill_bytes(context, job.grad_scores, 0, sizeof(T) * job.edges() * job.matrices);
    for (const bool centres : {false, true}) visit_points<T>(context, job, centres);
  });
}

}  // namespace mmsparse::MMS_ISA
