// Stencils are placed for a queue of samples, and then used for one channel after another. A
// vector holds a row of nodes along the last axis, or else channels where those are adjacent.
//
// To push, each thread owns a slab of the field. It looks through all the samples and adds only
// the terms that land in its slab: no atomics, no copies, and each cell's terms in sample order.
#include <algorithm>
#include <utility>

// Rows may be wider than registers, but the functions that return them are always inlined.
#pragma GCC diagnostic ignored "-Wpsabi"

#include "common/simd.h"
#include "spline/stencil.h"

void mmsparse::MMS_ISA::clear_spline_sums(const Context& context, void* sums, int64_t bytes) {
  fill_bytes(context, sums, 0, bytes);
}

#ifdef __AVX512F__
// Rows do not fill the wider vectors, so another build of this file is not worth its time.
void mmsparse::avx512::sweep_spline(const Context& context, const SplineJob& job) {
  avx2::sweep_spline(context, job);
}
#else

namespace mmsparse::MMS_ISA {
namespace {

constexpr int kMaxSlabs = 64;

// An x86 processor without AVX2 is rare enough to make do with the general form.
#if defined(__x86_64__) && !defined(__AVX2__)
constexpr bool kSpecialForms = false;
#else
constexpr bool kSpecialForms = true;
#endif

// The cells from `low` to `high` - 1 along the axis of `pushed` that has the longest stride.
struct Slab {
  int axis, low, high;
};

// Taps whose loop is not unrolled, which keeps the less common paths quick to compile.
template <class Axis>
struct Rolled {
  const decltype(Axis::weights)& weights;
  const decltype(Axis::read)&read, &write;
  int count;

  MMS_INLINE Rolled(const Axis& taps)
      : weights(taps.weights), read(taps.read), write(taps.write), count(taps.count()) {}
  template <class Body>
  MMS_INLINE void each(Body body) const {
    repeat<0>(count, body);
  }
};

template <class F>
class Sweeper {
  using T = typename F::T;
  using Offset = typename F::Offset;
  using Inner = typename Stencil<F>::Real;
  using Outer =
      std::conditional_t<F::kOrder == 1 && !F::kSloped, const decltype(Stencil<F>::outer)&,
                         Rolled<decltype(Stencil<F>::outer)> >;
  using Channels = typename Simd<T>::Vector;
  static constexpr int kRow = std::min(Inner::kRoom, 4), kRows = Inner::kRoom / kRow;
  static constexpr int kQueue = F::kGeneral ? 32 : 128;
  using Row = typename Simd<T, kRow>::Vector;
  using Mask = decltype(Row{} < Row{});

  struct Sample {
    Stencil<F> stencil;
    Row grad[3];
    const T* values;
    T *pulled, *grid_grad;
    bool gathers;                // in this slab: one slab does it for each sample
    bool reads_row, writes_row;  // the cells of its rows are adjacent, and ours
  };

 public:
  Sweeper(const SplineJob& job, Slab slab) : job_(job), slab_(slab) {
    const bool whole = slab.low == 0 && slab.high == job.axes[slab.axis].size;
    owned_low_ = slab.low * job.pushed.axes[slab.axis];
    owned_span_ = whole ? INT64_MAX : (slab.high - slab.low) * job.pushed.axes[slab.axis];
    for (int k = 0; k < Inner::kRoom; ++k) nodes_[k / kRow][k % kRow] = -(k <= job.axes[2].order);
    const bool adjacent = (!job.gathers() || job.field.channel == 1) &&
                          (!job.pushed.present || job.pushed.channel == 1);
    vector_channels_ = adjacent && !F::kSloped ? job.channels - job.channels % Simd<T>::kLanes : 0;
  }

  // Takes the samples from `begin` to `end` - 1 of a batch item.
  void run(int64_t item, int64_t begin, int64_t end) {
    field_ = static_cast<const T*>(job_.field.data) + item * job_.field.batch;
    pushed_ = static_cast<T*>(job_.pushed.data) + item * job_.pushed.batch;
    while (begin < end) {
      const int64_t line = begin / job_.samples[2];
      const int64_t position[3] = {line / job_.samples[1], line % job_.samples[1],
                                   begin % job_.samples[2]};
      const int64_t count = std::min(end - begin, job_.samples[2] - position[2]);
      queue_line(item, position, count);
      begin += count;
    }
    drain();
  }

 private:
  MMS_INLINE void queue_line(int64_t item, const int64_t (&position)[3], int64_t count) {
    const T* points = job_.grid.at<T>(item, position);
    const T* values = job_.values.at<T>(item, position);
    T* pulled = job_.pulled.at<T>(item, position);
    T* grid_grad = job_.grid_grad.at<T>(item, position);
    const SplineAxis& along = job_.axes[slab_.axis];
    const bool shared = owned_span_ != INT64_MAX;
    const double radius = 0.5 * (along.order + 1) + 0.01;
    for (int64_t i = 0; i < count; ++i) {
      const T* point = points + i * job_.grid.axes[2];
      Sample& sample = queue_[queued_];
      sample.gathers = job_.gathers();
      if (shared) {
        const double x = point[F::component(job_, slab_.axis) * job_.grid.component];
        // A boundary may fold the nodes of other samples into the slab.
        if (x + radius < slab_.low ? x - radius > -1
                                   : x - radius > slab_.high && x + radius < along.size)
          continue;
        sample.gathers &=
            (x >= slab_.low || slab_.low == 0) && (!(x >= slab_.high) || slab_.high == along.size);
      }
      sample.values = values + i * job_.values.axes[2];
      sample.pulled = pulled + i * job_.pulled.axes[2];
      sample.grid_grad = grid_grad + i * job_.grid_grad.axes[2];
      if (sample.stencil.place(job_, point)) {
        prepare_row(sample);
        if (++queued_ == kQueue) drain();
      } else if (sample.gathers) {
        write_zeros(sample);
      }
    }
  }

  MMS_INLINE void prepare_row(Sample& sample) const {
    Inner& inner = sample.stencil.inner;
    const int lanes = rows() * kRow;
    const bool within = inner.first >= 0 && inner.first + lanes <= job_.axes[2].size;
    sample.reads_row = within && job_.field.axes[2] == 1;
    sample.writes_row =
        within && job_.pushed.axes[2] == 1 &&
        (slab_.axis != 2 || (inner.first >= slab_.low && inner.first + lanes <= slab_.high));
    if (!sample.reads_row)
      for (int k = inner.count(); k < lanes; ++k) inner.read[k] = inner.read[0];
    for (Row& part : sample.grad) part = Row{};
  }

  void write_zeros(const Sample& sample) const {
    const auto same = [](T zero) { return zero; };
    for (int64_t channel = 0; job_.pulled.present && channel < job_.channels; ++channel)
      store_pulled<F>(job_, sample.pulled + channel * job_.pulled.channel, Jet<T>{}, same);
    if (job_.grid_grad.present)
      store_components<F>(job_, job_.grid_grad, sample.grid_grad, Jet<T>{}.slope, same);
  }

  __attribute__((noinline)) void drain() {
    if constexpr (!F::kSloped) {
      for (int i = 0; vector_channels_ && i < queued_; ++i) {
        if (queue_[i].gathers)
          job_.grid_grad.present ? pull_channels<true>(queue_[i]) : pull_channels<false>(queue_[i]);
        if (job_.pushed.present) push_channels(queue_[i]);
      }
    }
    for (int64_t channel = vector_channels_; channel < job_.channels; ++channel) {
      if (job_.gathers())
        job_.grid_grad.present ? pull_rows<true>(channel) : pull_rows<false>(channel);
      if (job_.pushed.present) push_rows(channel);
    }
    for (int i = 0; job_.grid_grad.present && i < queued_; ++i)
      if (queue_[i].gathers)
        store_components<F>(job_, job_.grid_grad, queue_[i].grid_grad, queue_[i].grad,
                            [](const Row& row) MMS_INLINED { return total(row); });
    queued_ = 0;
  }

  // The nodes of the last axis fill one row, or two above order 3.
  MMS_INLINE int rows() const { return F::kGeneral ? job_.axes[2].order / kRow + 1 : 1; }

  // Lanes beyond the last node may hold anything.
  MMS_INLINE Row without_spare(const Row& row, int number) const {
    return Inner::kFixed == kRow ? row : Row(Mask(row) & nodes_[number]);
  }
  static MMS_INLINE T total(const Row& row) {
    if constexpr (kRow == 2)
      return row[0] + row[1];
    else
      return (row[0] + row[2]) + (row[1] + row[3]);
  }

  // A row as one node, whose weights are vectors.
  struct RowTaps {
    Row weights[Inner::kDerivatives + 1][1];
    typename NoTaps<F>::Origin read, write;

    MMS_INLINE RowTaps(const Inner& inner, int number) {
      MMS_UNROLL
      for (int d = 0; d <= Inner::kDerivatives; ++d)
        std::memcpy(weights[d], inner.weights[d] + number * kRow, sizeof(Row));
    }
    template <class Body>
    MMS_INLINE void each(Body body) const {
      body(0);
    }
  };

  // Asks for the rows of a sample further down the queue, or else of one in the next channel.
  template <bool kWrite>
  MMS_INLINE void prefetch(const Sample* sample, const T* volume, bool last_channel) const {
    constexpr int kAhead = 24;
    if (F::kGeneral || F::kDims == 1 || queued_ < kAhead) return;
    const bool wraps = sample - queue_ + kAhead >= queued_;
    if (wraps && last_channel) return;
    if (wraps) volume += (kWrite ? job_.pushed : job_.field).channel;
    const Stencil<F>& next = sample[wraps ? kAhead - queued_ : kAhead].stencil;
    const auto offset = [](const auto& taps, int k)
                            MMS_INLINED { return kWrite ? taps.write[k] : taps.read[k]; };
    next.outer.each([&](int i) MMS_INLINED {
      const T* plane = volume + offset(next.inner, 0) + offset(next.outer, i);
      next.middle.each([&](int j)
                           MMS_INLINED { __builtin_prefetch(plane + offset(next.middle, j)); });
    });
  }

  template <size_t... kLane>
  static MMS_INLINE Row assemble(const T* line, const Offset* offsets,
                                 std::index_sequence<kLane...>) {
    return Row{line[offsets[kLane]]...};
  }

  template <int K>
  MMS_INLINE Jet<Row> gather_row(const Sample& sample, const T* field, int number) const {
    const auto& [outer, middle, inner] = sample.stencil;
    const Offset* offsets = inner.read + number * kRow;
    if (__builtin_expect(sample.reads_row, true))
      return gather<K, Row, 2>(RowTaps(inner, number), Outer(outer), middle, field + offsets[0],
                               [](const T* line) MMS_INLINED {
                                 Row row;
                                 std::memcpy(&row, line, sizeof row);
                                 return row;
                               });
    return gather<K, Row, 2>(RowTaps(inner, number), Rolled(outer), Rolled(middle), field,
                             [&](const T* line) MMS_INLINED {
                               return assemble(line, offsets, std::make_index_sequence<kRow>());
                             });
  }

  template <bool kGridGrad>
  MMS_INLINE void pull_rows(int64_t channel) {
    const T* field = field_ + channel * job_.field.channel;
    const int64_t in_values = channel * job_.values.channel;
    const int64_t in_pulled = channel * job_.pulled.channel;
    const Row zero = -Row{};
    for (Sample *sample = queue_, *end = queue_ + queued_; sample < end; ++sample) {
      prefetch<false>(sample, field, channel + 1 == job_.channels);
      if (!sample->gathers) continue;
      Jet<Row> pulled = {zero, {zero, zero, zero}, {}};
      for (int number = 0; number < rows(); ++number) {
        const Jet<Row> jet = gather_row<F::kSloped + kGridGrad>(*sample, field, number);
        Row grad[3] = {zero, zero, zero};
        if constexpr (kGridGrad)
          Value<F>::load(job_, sample->values + in_values).add_grid_grad(job_, jet, grad);
        pulled.value += without_spare(jet.value, number);
        MMS_UNROLL
        for (int axis = 3 - F::kDims; axis < 3; ++axis) {
          if constexpr (F::kSloped) pulled.slope[axis] += without_spare(jet.slope[axis], number);
          if constexpr (kGridGrad) sample->grad[axis] += without_spare(grad[axis], number);
        }
      }
      if (job_.pulled.present)
        store_pulled<F>(job_, sample->pulled + in_pulled, pulled,
                        [](const Row& row) MMS_INLINED { return total(row); });
    }
  }

  MMS_INLINE void push_rows(int64_t channel) {
    T* pushed = pushed_ + channel * job_.pushed.channel;
    const int64_t in_values = channel * job_.values.channel, low = owned_low_;
    const uint64_t span = owned_span_;
    for (const Sample *sample = queue_, *end = queue_ + queued_; sample < end; ++sample) {
      prefetch<true>(sample, pushed, channel + 1 == job_.channels);
      const auto& [outer, middle, inner] = sample->stencil;
      const Value<F> value = Value<F>::load(job_, sample->values + in_values);
      for (int number = 0; number < rows(); ++number) {
        const Offset* offsets = inner.write + number * kRow;
        const int nodes = std::min(inner.count() - number * kRow, kRow);
        const auto add_row = [&](int64_t owned, const Row& terms) MMS_INLINED {
          if (uint64_t(owned) >= span) return;
          Row row;
          std::memcpy(&row, pushed + (low + owned), sizeof row);
          row += without_spare(terms, number);
          std::memcpy(pushed + (low + owned), &row, sizeof row);
        };
        const auto add_nodes = [&](int64_t line, const Row& terms) MMS_INLINED {
          for (int k = 0; k < nodes; ++k)
            if (uint64_t(line + offsets[k]) < span) pushed[low + line + offsets[k]] += terms[k];
        };
        const RowTaps row(inner, number);
        if (__builtin_expect(sample->writes_row, true))
          value.template scatter<2>(row, Outer(outer), middle, offsets[0] - low, add_row);
        else
          value.template scatter<2>(row, Rolled(outer), Rolled(middle), -low, add_nodes);
      }
    }
  }

  MMS_INLINE Channels load_values(const Sample& sample, int64_t channel) const {
    const T* from = sample.values + channel * job_.values.channel;
    if (job_.values.channel == 1) return Simd<T>::load(from);
    Channels values = {};
    MMS_UNROLL
    for (int lane = 0; lane < Simd<T>::kLanes; ++lane)
      values[lane] = from[lane * job_.values.channel];
    return values;
  }

  template <bool kGridGrad>
  MMS_INLINE void pull_channels(Sample& sample) const {
    const Stencil<F>& stencil = sample.stencil;
    Channels grad[3] = {};
    for (int64_t channel = 0; channel < vector_channels_; channel += Simd<T>::kLanes) {
      const Jet<Channels> jet = gather<kGridGrad, Channels>(
          Rolled(stencil.outer), Rolled(stencil.middle), stencil.inner, field_ + channel,
          [](const T* node) MMS_INLINED { return Simd<T>::load(node); });
      if constexpr (kGridGrad)
        Value<F, Channels>{{load_values(sample, channel)}}.add_grid_grad(job_, jet, grad);
      if (!job_.pulled.present) continue;
      T* to = sample.pulled + channel * job_.pulled.channel;
      if (job_.pulled.channel == 1)
        Simd<T>::store(to, jet.value);
      else
        for (int lane = 0; lane < Simd<T>::kLanes; ++lane)
          to[lane * job_.pulled.channel] = jet.value[lane];
    }
    for (int axis = 3 - F::kDims; kGridGrad && axis < 3; ++axis) {
      T sum = 0;
      for (int lane = 0; lane < Simd<T>::kLanes; ++lane) sum += grad[axis][lane];
      sample.grad[axis][0] = sum;
    }
  }

  MMS_INLINE void push_channels(const Sample& sample) const {
    const Stencil<F>& stencil = sample.stencil;
    const uint64_t span = owned_span_;
    for (int64_t channel = 0; channel < vector_channels_; channel += Simd<T>::kLanes) {
      T* pushed = pushed_ + channel + owned_low_;
      Value<F, Channels>{{load_values(sample, channel)}}.scatter(
          Rolled(stencil.outer), Rolled(stencil.middle), stencil.inner, -owned_low_,
          [&](int64_t owned, Channels terms) MMS_INLINED {
            if (uint64_t(owned) < span)
              Simd<T>::store(pushed + owned, Simd<T>::load(pushed + owned) + terms);
          });
    }
  }

  const SplineJob job_;
  const Slab slab_;
  int64_t owned_low_, owned_span_;  // the slab, as offsets within one channel of `pushed`
  int64_t vector_channels_;
  Mask nodes_[kRows];
  const T* field_;
  T* pushed_;
  int queued_ = 0;
  Sample queue_[kQueue];
};

using Sweep = void (*)(const SplineJob&, Slab, int64_t item, int64_t begin, int64_t end);

// Cuts `axis` into slabs that get about as many samples each, to judge by a few of them.
void cut_slabs(const SplineJob& job, int axis, int slabs, int* cuts) {
  constexpr int kProbes = 1024;
  constexpr double kGolden = 0.6180339887498949;  // spreads the probes out of step with any grid
  const int64_t samples = job.batch * job.samples[0] * job.samples[1] * job.samples[2];
  const int size = job.axes[axis].size;
  int cells[kProbes], found = 0;
  for (int probe = 0; probe < kProbes; ++probe) {
    int64_t rest = int64_t(std::fmod(probe * kGolden, 1.0) * double(samples));
    int64_t offset = (axis - 3 + job.dims) * job.grid.component;
    for (int a = 2; a >= 0; rest /= job.samples[a--])
      offset += rest % job.samples[a] * job.grid.axes[a];
    offset += rest * job.grid.batch;
    const double x = real_at(job.grid.data, job.dtype == DType::Float64, offset);
    if (x >= 0 && x < size) cells[found++] = int(x);
  }
  std::sort(cells, cells + found);
  for (int slab = 1; slab < slabs; ++slab)
    cuts[slab] = found ? cells[slab * found / slabs] : int(int64_t(slab) * size / slabs);
}

}  // namespace

void sweep_spline(const Context& context, const SplineJob& job) {
  Sweep sweep = nullptr;
  dispatch_form<int64_t, kSpecialForms>(job, [&](auto form) {
    sweep = [](const SplineJob& job, Slab slab, int64_t item, int64_t begin, int64_t end) {
      Sweeper<decltype(form)>(job, slab).run(item, begin, end);
    };
  });
  const int64_t samples = job.samples[0] * job.samples[1] * job.samples[2];
  int64_t work = std::max<int64_t>(job.channels, 1);  // of a sample
  for (const SplineAxis& axis : job.axes) work *= axis.order + 1;
  const int64_t grain = ceil_div(1 << 17, work + 16);

  if (!job.pushed.present) {
    return parallel_for(context, job.batch * samples, grain, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin / samples; item * samples < end; ++item)
        sweep(job, {2, 0, job.axes[2].size}, item, std::max<int64_t>(begin - item * samples, 0),
              std::min(end - item * samples, samples));
    });
  }

  const int axis = int(std::max_element(job.pushed.axes, job.pushed.axes + 3) - job.pushed.axes);
  const int64_t fields = job.pushed.batch ? job.batch : 1, items = job.batch / fields;
  const int slabs = int(std::min<int64_t>({ceil_div(context.threads, fields), kMaxSlabs,
                                           job.axes[axis].size, ceil_div(items * samples, grain)}));
  int cuts[kMaxSlabs + 1] = {};
  cuts[slabs] = job.axes[axis].size;
  if (slabs > 1) cut_slabs(job, axis, slabs, cuts);
  const int64_t tasks_at_once = slabs > 1 ? 1 : ceil_div(grain, items * samples);
  parallel_for(context, fields * slabs, tasks_at_once, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const Slab slab = {axis, cuts[task % slabs], cuts[task % slabs + 1]};
      for (int64_t item = 0; slab.low < slab.high && item < items; ++item)
        sweep(job, slab, task / slabs * items + item, 0, samples);
    }
  });
}

}  // namespace mmsparse::MMS_ISA
#endif
