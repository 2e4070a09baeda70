#include <algorithm>

#include "common/cpu.h"
#include "norm/norm.h"

namespace mmsparse::MMS_ISA {
namespace {

// Calls add(first element of a row, first sums, second sums) for every row, then
// finish(channel, first total, second total).
template <class T, class Add, class Finish>
void sum_columns(const Context& context, const NormShape& shape, Add add, Finish finish) {
  const int64_t channels = shape.channels;
  T* partials = static_cast<T*>(shape.partials);
  parallel_for(context, shape.parts, 1, [&](int64_t part, int64_t) {
    T* sums = partials + part * 2 * channels;
    std::fill_n(sums, 2 * channels, T(0));
    for (int64_t row = part * shape.rows.live() / shape.parts;
         row < (part + 1) * shape.rows.live() / shape.parts; ++row)
      add(row * channels, sums, sums + channels);
  });
  for (int c = 0; c < channels; ++c) {
    double first = 0, second = 0;
    for (int part = 0; part < shape.parts; ++part) {
      first += partials[part * 2 * channels + c];
      second += partials[(part * 2 + 1) * channels + c];
    }
    finish(c, first, second);
  }
}

// The pass that writes the result.
template <class Visit>
void for_each_row(const Context& context, const NormShape& shape, Visit visit) {
  if (shape.stage == Stage::Sums) return;
  parallel_for(context, shape.rows.live(), ceil_div(1 << 15, shape.channels),
               [&](int64_t begin, int64_t end) {
                 for (int64_t row = begin; row < end; ++row) visit(row * shape.channels);
               });
}

template <class T>
void forward(const Context& context, const NormJob& job) {
  const int channels = job.channels;
  const T *x = static_cast<const T*>(job.x), *residual = static_cast<const T*>(job.residual);
  sum_columns<T>(
      context, job,
      [=](int64_t at, T* sum, T* squares) {
#pragma omp simd
        for (int c = 0; c < channels; ++c) {
          const T centred = x[at + c] - x[c];
          sum[c] += centred;
          squares[c] += centred * centred;
        }
      },
      [&](int c, double sum, double squares) {
        const ChannelState state{read_channel(job.gamma, c, 1.0), read_channel(job.beta, c, 0.0),
                                 read_channel(job.running_mean, c, 0.0),
                                 read_channel(job.running_var, c, 1.0)};
        job.finish<T>(c, state, job.parts ? x[c] : 0, sum, squares,
                      [&](auto& vector, double value) { write_channel(vector, c, value); });
      });
  const T* statistics = static_cast<const T*>(job.statistics);
  const T *mean = statistics + kMean * channels, *scale = statistics + kScale * channels,
          *beta = statistics + kBeta * channels;
  const T floor = job.relu ? T(0) : -T(INFINITY);
  T* out = static_cast<T*>(job.out);
  for_each_row(context, job, [=](int64_t at) {
    const auto write = [=](auto added) {
#pragma omp simd
      for (int c = 0; c < channels; ++c) {
        const T value = (x[at + c] - mean[c]) * scale[c] + beta[c] + added(c);
        out[at + c] = value < floor ? floor : value;
      }
    };
    residual ? write([=](int c) { return residual[at + c]; }) : write([](int) { return T(0); });
  });
}

// The first pass leaves the masked gradient in memory for the second.
template <class T>
void backward(const Context& context, const NormGradJob& job) {
  const int channels = job.channels;
  const T *x = static_cast<const T*>(job.x), *grad = static_cast<const T*>(job.grad),
          *out = static_cast<const T*>(job.out);
  const T* statistics = static_cast<const T*>(job.statistics);
  const T *mean = statistics + kMean * channels, *scale = statistics + kScale * channels,
          *beta = statistics + kBeta * channels;
  T *grad_x = static_cast<T*>(job.grad_x),
    *masked = out ? static_cast<T*>(job.grad_residual) : grad_x;
  T* terms = static_cast<T*>(job.partials) + int64_t(job.parts) * 2 * channels;
  sum_columns<T>(
      context, job,
      [=, relu = job.relu](int64_t at, T* sum, T* moment) {
        const auto add = [=](auto activation) {
#pragma omp simd
          for (int c = 0; c < channels; ++c) {
            const T incoming = grad[at + c], g = activation(c) <= 0 ? T(0) : incoming;
            masked[at + c] = g;
            sum[c] += g;
            moment[c] += g * (x[at + c] - mean[c]);
          }
        };
        if (out) return add([=](int c) { return out[at + c]; });
        if (relu) return add([=](int c) { return (x[at + c] - mean[c]) * scale[c] + beta[c]; });
        add([](int) { return T(1); });
      },
      [&](int c, double sum, double moment) {
        const GradTerms found =
            job.finish(c, statistics[kInverseStd * channels + c], sum, moment,
                       [&](auto& vector, double value) { write_channel(vector, c, value); });
        terms[c] = T(found.constant), terms[channels + c] = T(found.slope);
      });
  for_each_row(context, job, [=](int64_t at) {
#pragma omp simd
    for (int c = 0; c < channels; ++c)
      grad_x[at + c] =
          (masked[at + c] - terms[c] - (x[at + c] - mean[c]) * terms[channels + c]) * scale[c];
  });
}

}  // namespace

void batch_norm(const Context& context, const NormJob& job) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) { forward<decltype(zero)>(context, job); });
}

void batch_norm_backward(const Context& context, const NormGradJob& job) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) { backward<decltype(zero)>(context, job); });
}

}  // namespace mmsparse::MMS_ISA
