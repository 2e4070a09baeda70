// The nodes and weights of one sample, and the sums over them. The CPU and CUDA share all of it.
#pragma once

#include <type_traits>

#include "spline/bounds.h"

namespace mmsparse {
namespace {  // so that each instruction set keeps its own copy of what is not inlined

constexpr int kAnyOrder = -1;

// What a kernel is compiled for. The general form has three axes of kAnyOrder.
template <class Real, class Index, int kAxes, int kDegree, bool kSlopes>
struct Form {
  using T = Real;
  using Offset = Index;
  static constexpr int kDims = kAxes, kOrder = kDegree, kSloped = kSlopes;
  static constexpr bool kGeneral = kDegree == kAnyOrder;

  // The grid's component for `axis`, which is negative for a leading axis that the field lacks.
  static MMS_INLINE int component(const SplineJob& job, int axis) {
    return axis - 3 + (kGeneral ? job.dims : kDims);
  }
};

// Calls body(Form()). If kSpecial, orders 1 to 3 in float32 have forms of their own.
template <class GeneralOffset, bool kSpecial = true, class Body>
void dispatch_form(const SplineJob& job, Body body) {
  const bool plain = job.dtype == DType::Float32 && !job.wide && job.adding == Adding::Floats;
  int order = plain ? job.axes[2].order : kAnyOrder;
  for (int axis = 3 - job.dims; axis < 2; ++axis)
    if (job.axes[axis].order != order) order = kAnyOrder;

  const auto choose = [&](auto sloped) {
    constexpr bool kSloped = decltype(sloped)::value;
    if constexpr (kSpecial) {
      const auto special = [&](auto degree) {
        constexpr int kOrder = decltype(degree)::value;
        if (job.dims == 1) return body(Form<float, int, 1, kOrder, kSloped>());
        if (job.dims == 2) return body(Form<float, int, 2, kOrder, kSloped>());
        body(Form<float, int, 3, kOrder, kSloped>());
      };
      if (order == 1) return special(std::integral_constant<int, 1>());
      if (order == 2) return special(std::integral_constant<int, 2>());
      if (order == 3) return special(std::integral_constant<int, 3>());
    }
    const auto general = [&](auto zero) {
      if (job.wide) return body(Form<decltype(zero), int64_t, 3, kAnyOrder, kSloped>());
      body(Form<decltype(zero), GeneralOffset, 3, kAnyOrder, kSloped>());
    };
    job.dtype == DType::Float64 ? general(double()) : general(float());
  };
  job.sloped ? choose(std::true_type()) : choose(std::false_type());
}

// Calls body(0) to body(count - 1), unrolled if the count is kFixed and not 0.
template <int kFixed, class Body>
MMS_INLINE void repeat(int count, Body body) {
  if constexpr (kFixed > 0) {
    MMS_UNROLL
    for (int i = 0; i < kFixed; ++i) body(i);
  } else {
#ifdef __CUDACC__
#pragma unroll 1
#else
#pragma GCC unroll 1
#endif
    for (int i = 0; i < count; ++i) body(i);
  }
}

// A sample's nodes on one axis.
template <class T, class Offset, int kOrder, bool kSloped>
struct Taps {
  static constexpr int kFixed = kOrder + 1, kDerivatives = kSloped + 1;
  static constexpr int kRoom = kOrder == kAnyOrder ? kMaxOrder + 1 : kOrder == 2 ? 4 : kFixed;

  T weights[kDerivatives + 1][kRoom];  // and their derivatives, with the boundary's signs
  Offset read[kRoom], write[kRoom];    // in the field and in `pushed`
  int first, order;

  MMS_INLINE int count() const { return kFixed ? kFixed : order + 1; }
  template <class Body>
  MMS_INLINE void each(Body body) const {
    repeat<kFixed>(count(), body);
  }

  // False if the sample at `x` does not count, or has only nodes of sign 0.
  MMS_INLINE bool place(const SplineJob& job, int axis, T x) {
    if constexpr (kOrder == 1 && !kSloped)
      return place_inline(job, axis, x);
    else
      return place_by_call(job, axis, x);
  }

 private:
  MMS_CPU_OUTLINED bool place_by_call(const SplineJob& job, int axis, T x) {
    return place_inline(job, axis, x);
  }

  MMS_INLINE bool place_inline(const SplineJob& job, int axis, T x) {
    const SplineAxis& along = job.axes[axis];
    if (!(x > T(along.low) && x < T(along.high))) return false;
    order = kFixed ? kOrder : along.order;
    const T whole = order ? std::floor(x) : std::round(x);
    T fraction = x - whole;
    first =
        std::abs(whole) < T(kFarNode) ? int(whole) : nearer_node(whole, along.size, along.bound);
    first -= order / 2;
    if (order && order % 2 == 0) {
      first += fraction >= T(0.5);
      fraction += fraction >= T(0.5) ? T(-0.5) : T(0.5);
    }
    weigh(fraction, kSloped && job.absolute);

    const Offset reading = Offset(job.field.axes[axis]), writing = Offset(job.pushed.axes[axis]);
    if (first >= 0 && first + order < along.size) {
      each([&](int k)
               MMS_INLINED { read[k] = (first + k) * reading, write[k] = (first + k) * writing; });
      return true;
    }
    return fold(along, reading, writing);
  }

  MMS_CPU_OUTLINED bool fold(const SplineAxis& along, Offset reading, Offset writing) {
    bool real = false;
    each([&](int k) MMS_INLINED {
      const Cell cell = cell_of(first + k, along.size, along.bound);
      read[k] = cell.index * reading, write[k] = cell.index * writing;
      MMS_UNROLL
      for (int d = 0; d <= kDerivatives; ++d) weights[d][k] *= T(cell.sign);
      real |= cell.sign != 0;
    });
    return real;
  }

  // De Boor's recurrence, whose terms are never negative. The derivative of a spline is the
  // difference of two of the degree below.
  MMS_INLINE void weigh(T t, bool absolute) {
    MMS_UNROLL
    for (int d = 0; d <= kDerivatives; ++d) {
      MMS_UNROLL
      for (int k = 0; k < kRoom; ++k) weights[d][k] = T(d == 0 && k == 0);
    }
    MMS_UNROLL
    for (int degree = 1; degree < (kFixed ? kFixed : kRoom); ++degree) {
      if (degree > order) break;
      MMS_UNROLL
      for (int k = degree; k >= 0; --k) {
        MMS_UNROLL
        for (int d = kDerivatives; d > 0; --d)
          weights[d][k] = (k ? weights[d - 1][k - 1] : T(0)) - weights[d - 1][k];
        const T rising = k ? (t + T(degree - k)) * weights[0][k - 1] : T(-0.0);
        const T falling = k < degree ? (T(k + 1) - t) * weights[0][k] : T(-0.0);
        weights[0][k] = (k == degree ? t * weights[0][k - 1] : rising + falling) * (T(1) / degree);
      }
    }
    if (!absolute) return;
    MMS_UNROLL
    for (int d = 1; d <= kDerivatives; ++d) {
      MMS_UNROLL
      for (int k = 0; k < kRoom; ++k) weights[d][k] = std::abs(weights[d][k]);
    }
  }
};

// An axis that the field lacks.
template <class F>
struct NoTaps {
  struct Weights {
    struct Constant {
      typename F::T value;
      MMS_INLINE typename F::T operator[](int) const { return value; }
    };
    MMS_INLINE Constant operator[](int derivative) const { return {typename F::T(!derivative)}; }
  } weights;
  struct Origin {
    MMS_INLINE int operator[](int) const { return 0; }
  } read, write;

  MMS_INLINE int count() const { return 1; }
  template <class Body>
  MMS_INLINE void each(Body body) const {
    body(0);
  }
};

template <class F>
struct Stencil {
  using T = typename F::T;
  using Real = Taps<T, typename F::Offset, F::kOrder, F::kSloped>;
  std::conditional_t<F::kDims >= 3, Real, NoTaps<F>> outer;
  std::conditional_t<F::kDims >= 2, Real, NoTaps<F>> middle;
  Real inner;

  // Calls body(taps, axis) for each axis that the form has.
  template <class Body>
  MMS_INLINE void each_axis(Body body) {
    if constexpr (F::kDims >= 3) body(outer, 0);
    if constexpr (F::kDims >= 2) body(middle, 1);
    body(inner, 2);
  }

  // False if the sample reads 0 and writes nothing; the stencil is then not to be used.
  MMS_INLINE bool place(const SplineJob& job, const T* point) {
    T x[3];
    MMS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const int component = F::component(job, axis);
      x[axis] = component < 0 ? 0 : point[component * typename F::Offset(job.grid.component)];
    }
    bool counts = true;
    each_axis([&](Real& taps, int axis)
                  MMS_INLINED { counts = counts && taps.place(job, axis, x[axis]); });
    return counts;
  }
};

// A spline's value and derivatives at a sample.
template <class V>
struct Jet {
  V value, slope[3], curve[3][3];
};

// The jet, up to derivative K, of the values load(pointer to a node). The taps a, b and c are
// those of the axes A, A + 1 and A + 2, modulo 3.
template <int K, class V, int A = 0, class Outer, class Middle, class Inner, class T, class Load>
MMS_INLINE Jet<V> gather(const Outer& a, const Middle& b, const Inner& c, const T* field,
                         Load load) {
  constexpr int B = (A + 1) % 3, C = (A + 2) % 3;
  const V zero = -V{};  // adding to minus zero compiles to nothing
  Jet<V> jet = {zero, {zero, zero, zero}, {}};
  a.each([&](int i) MMS_INLINED {
    V plane = zero, plane_b = zero, plane_c = zero, plane_bb = zero, plane_bc = zero,
      plane_cc = zero;
    const T* in_plane = field + a.read[i];
    b.each([&](int j) MMS_INLINED {
      V line = zero, line_c = zero, line_cc = zero;
      const T* in_line = in_plane + b.read[j];
      c.each([&](int k) MMS_INLINED {
        const V node = load(in_line + c.read[k]);
        line += c.weights[0][k] * node;
        if constexpr (K >= 1) line_c += c.weights[1][k] * node;
        if constexpr (K >= 2) line_cc += c.weights[2][k] * node;
      });
      plane += b.weights[0][j] * line;
      if constexpr (K >= 1) plane_b += b.weights[1][j] * line, plane_c += b.weights[0][j] * line_c;
      if constexpr (K >= 2) {
        plane_bb += b.weights[2][j] * line;
        plane_bc += b.weights[1][j] * line_c;
        plane_cc += b.weights[0][j] * line_cc;
      }
    });
    jet.value += a.weights[0][i] * plane;
    if constexpr (K >= 1) {
      jet.slope[A] += a.weights[1][i] * plane;
      jet.slope[B] += a.weights[0][i] * plane_b;
      jet.slope[C] += a.weights[0][i] * plane_c;
    }
    if constexpr (K >= 2) {
      jet.curve[A][A] += a.weights[2][i] * plane;
      jet.curve[B][A] = jet.curve[A][B] += a.weights[1][i] * plane_b;
      jet.curve[C][A] = jet.curve[A][C] += a.weights[1][i] * plane_c;
      jet.curve[B][B] += a.weights[0][i] * plane_bb;
      jet.curve[C][B] = jet.curve[B][C] += a.weights[0][i] * plane_bc;
      jet.curve[C][C] += a.weights[0][i] * plane_cc;
    }
  });
  return jet;
}

// One sample's entry of `values` for one channel: parts[0], or a part for each axis if sloped.
template <class F, class V = typename F::T>
struct Value {
  V parts[3];

  static MMS_INLINE Value load(const SplineJob& job, const V* from) {
    Value value = {};
    if constexpr (F::kSloped) {
      MMS_UNROLL
      for (int axis = 0; axis < 3; ++axis) {
        const int component = F::component(job, axis);
        if (component >= 0)
          value.parts[axis] = from[component * typename F::Offset(job.values.component)];
      }
    } else {
      value.parts[0] = *from;
    }
    return value;
  }

  template <class Sum>
  MMS_INLINE void add_grid_grad(const SplineJob& job, const Jet<Sum>& jet, Sum (&grad)[3]) const {
    MMS_UNROLL
    for (int b = 3 - F::kDims; b < 3; ++b) {
      if constexpr (F::kSloped) {
        MMS_UNROLL
        for (int a = 3 - F::kDims; a < 3; ++a) grad[b] += parts[a] * jet.curve[a][b];
      } else {
        grad[b] += parts[0] * jet.slope[b];
      }
    }
  }

  // The transpose of gather(): calls add(offset in `pushed`, term) for each node.
  template <int A = 0, class Outer, class Middle, class Inner, class Place, class Add>
  MMS_INLINE void scatter(const Outer& a, const Middle& b, const Inner& c, Place origin,
                          Add add) const {
    constexpr int B = (A + 1) % 3, C = (A + 2) % 3;
    a.each([&](int i) MMS_INLINED {
      const auto plane = parts[F::kSloped ? A : 0] * a.weights[F::kSloped][i];
      const Place in_plane = origin + a.write[i];
      b.each([&](int j) MMS_INLINED {
        auto line = plane * b.weights[0][j];
        if constexpr (F::kSloped) line += parts[B] * a.weights[0][i] * b.weights[1][j];
        const Place in_line = in_plane + b.write[j];
        c.each([&](int k) MMS_INLINED {
          auto term = line * c.weights[0][k];
          if constexpr (F::kSloped)
            term += parts[C] * a.weights[0][i] * b.weights[0][j] * c.weights[1][k];
          add(in_line + c.write[k], term);
        });
      });
    });
  }
};

// Writes finish(parts[axis]) as the components of an entry of `to`.
template <class F, class V, class Finish>
MMS_INLINE void store_components(const SplineJob& job, const Strided& to, typename F::T* entry,
                                 const V (&parts)[3], Finish finish) {
  MMS_UNROLL
  for (int axis = 0; axis < 3; ++axis) {
    const int component = F::component(job, axis);
    if (component >= 0) entry[component * typename F::Offset(to.component)] = finish(parts[axis]);
  }
}

template <class F, class V, class Finish>
MMS_INLINE void store_pulled(const SplineJob& job, typename F::T* entry, const Jet<V>& jet,
                             Finish finish) {
  if constexpr (F::kSloped)
    store_components<F>(job, job.pulled, entry, jet.slope, finish);
  else
    *entry = finish(jet.value);
}

}  // namespace
}  // namespace mmsparse
