#include "attention/attention.h"

#include <algorithm>
#include <climits>

#include "common/call.h"

namespace mmsparse {
namespace {

// Checks tensors against a job as it fills the job in.
class Plan {
 public:
  PairJob job{};

  // `like` gives the device, the type, the heads and the channels.
  Plan(const char* op, PairStep step, const WalkTensors& walk, const Tensor& like)
      : call_(op, like), bins_(std::get<3>(walk)) {
    const auto& [starts, order, partners, bins, partner_rows] = walk;
    job.step = step;
    job.scale = 1;
    job.dtype = call_.floating("features", like);
    call_.expect("features", like, job.dtype, {kAny, kAny, kAny});
    call_.check(like.shape[1] > 0 && like.shape[2] > 0, "there must be a head and a channel");
    call_.check(like.shape[1] <= INT_MAX / 2 / like.shape[2], "a row has too many channels");
    job.heads = int(like.shape[1]);
    job.channels = int(like.shape[2]);
    job.width = int(round_up(job.channels, call_.on_cuda() ? 4 : 1));

    call_.expect("offsets", starts, DType::Int32, {kAny});
    call_.expect("the pairs", partners, DType::Int32, {kAny});
    call_.expect_optional("order", order, DType::Int32, {partners.shape[0]});
    call_.check(starts.shape[0] > 0, "offsets needs one entry more than there are rows");
    call_.check(partner_rows >= 0 && partner_rows <= INT_MAX, "cannot pair with ", partner_rows,
                " rows");
    job.walk = {call_.rows(starts).capacity - 1,
                int(partner_rows),
                call_.rows(partners).capacity,
                starts.as<int>(),
                order.as<int>(),
                partners.as<int>()};
  }

  void* features(const char* name, const Tensor& tensor, int rows) const {
    call_.expect(name, tensor, job.dtype, {rows, job.heads, job.channels});
    return tensor.data;
  }
  void* own(const char* name, const Tensor& tensor) const {
    return features(name, tensor, job.walk.rows);
  }
  void* partner(const char* name, const Tensor& tensor) const {
    return features(name, tensor, job.walk.partner_rows);
  }
  void* weights(const char* name, const Tensor& tensor) const {
    call_.expect(name, tensor, job.dtype, {job.walk.pairs, job.heads});
    return tensor.data;
  }
  void* statistics(const char* name, const Tensor& tensor) const {
    call_.expect(name, tensor, accumulator_of(job.dtype), {queries(), job.heads});
    return tensor.data;
  }
  void* table(const char* name, const Tensor& tensor) {
    if (!tensor) return nullptr;
    const int64_t length = job.walk.length ? job.walk.length : kAny;
    call_.expect(name, tensor, accumulator_of(job.dtype), {length, job.heads, job.channels, 3});
    call_.expect("rel_idx", bins_, DType::Int32, {job.walk.pairs, 3});
    call_.check(tensor.shape[0] > 0, name, " has no bins");
    call_.check(tensor.shape[0] <= INT_MAX / 8 / job.width, name, " is too large");
    job.walk.length = int(tensor.shape[0]);
    job.walk.bins = bins_.as<int>();
    return tensor.data;
  }

  void read_attention(const QkvTensors& qkv, const QkvTensors& tables, double scale,
                      const Tensor& log_sums) {
    job.q = features("q", qkv[kQ], queries());
    job.k = features("k", qkv[kK], keys());
    job.v = features("v", qkv[kV], keys());
    job.tables[kQ] = table("table_q", tables[kQ]);
    job.tables[kK] = table("table_k", tables[kK]);
    job.tables[kV] = table("table_v", tables[kV]);
    job.log_sums = statistics("log_sums", log_sums);
    job.scale = scale;
    job.has_product = job.has_partner = job.has_out = true;
  }

  void run() {
    if (job.table_grads[0] || job.table_grads[1])
      job.sums = job.step == PairStep::QueryGrad ? 2 : 1;
    const int64_t table_bytes = job.table_size() * size_of(accumulator_of(job.dtype));
    const bool spills = call_.on_cuda() && job.histogram_bytes() >= call_.context().shared_bytes;
    const int64_t histogram_bytes = spills ? job.heads * job.histogram_bytes() : 0;
    job.parts = count_parts(job.sums * table_bytes + histogram_bytes);
    if (table_bytes) {
      const int64_t packed = 3 * table_bytes, partials = job.parts * job.sums * table_bytes;
      char* scratch = call_.scratch(packed + partials + job.parts * histogram_bytes);
      job.packed = scratch;
      job.partials = scratch + packed;
      if (spills) job.histograms = scratch + packed + partials;
    }
    MMS_RUN_SIMD(call_, walk_pairs, job);
  }

 private:
  bool by_key() const { return job.step == PairStep::KeyGrad; }
  int queries() const { return by_key() ? job.walk.partner_rows : job.walk.rows; }
  int keys() const { return by_key() ? job.walk.rows : job.walk.partner_rows; }

  // Two blocks fill a multiprocessor. On the CPU, a part's work must outweigh its partial sums.
  int count_parts(int64_t bytes_each) const {
    constexpr int64_t kScratchBytes = 128 << 20;
    const int64_t wanted = call_.on_cuda() ? 2 * call_.context().multiprocessors / job.heads
                           : job.sums ? std::min(job.walk.pairs / (3 * job.walk.length) / 64, 128)
                                      : job.walk.pairs / 2048;
    const int64_t affordable = std::min(wanted, kScratchBytes / std::max<int64_t>(bytes_each, 1));
    return int(
        std::min(std::max<int64_t>(affordable, 1), ceil_div(job.walk.rows, PairJob::kTileRows)));
  }

  Call call_;
  const Tensor& bins_;
};

}  // namespace

void pair_dot(const WalkTensors& walk, const Tensor& q, const Tensor& k, const Tensor& table_q,
              const Tensor& table_k, bool product, const Tensor& out) {
  Plan plan("pair_dot", PairStep::Dot, walk, q);
  PairJob& job = plan.job;
  job.has_product = product;
  job.has_partner = product || table_k;
  job.q = plan.own("q", q);
  if (job.has_partner) job.k = plan.partner("k", k);
  job.tables[kQ] = plan.table("table_q", table_q);
  job.tables[kK] = plan.table("table_k", table_k);
  job.weights = plan.weights("out", out);
  plan.run();
}

void pair_sum(const WalkTensors& walk, const Tensor& weights, const Tensor& v, const Tensor& table,
              const Tensor& out, const Tensor& grad, const Tensor& grad_table) {
  Plan plan("pair_sum", PairStep::Sum, walk, out ? out : grad);
  PairJob& job = plan.job;
  job.has_out = bool(out);
  job.has_partner = out && v;
  job.weights = plan.weights("weights", weights);
  if (job.has_partner) job.v = plan.partner("v", v);
  if (out) job.out = plan.own("out", out), job.tables[kV] = plan.table("table", table);
  if (grad_table) job.grad = plan.own("grad", grad);
  job.table_grads[0] = plan.table("grad_table", grad_table);
  plan.run();
}

void pair_attention(const WalkTensors& walk, const QkvTensors& qkv, const QkvTensors& tables,
                    double scale, const Tensor& out, const Tensor& log_sums) {
  Plan plan("pair_attention", PairStep::Attend, walk, qkv[kQ]);
  plan.read_attention(qkv, tables, scale, log_sums);
  plan.job.out = plan.own("out", out);
  plan.run();
}

void pair_attention_query_grad(const WalkTensors& walk, const QkvTensors& qkv,
                               const QkvTensors& tables, double scale, const Tensor& grad,
                               const Tensor& log_sums, const Tensor& deltas, const Tensor& out,
                               const Tensor& grad_q, const Tensor& grad_table_q,
                               const Tensor& grad_table_v) {
  Plan plan("pair_attention backward", PairStep::QueryGrad, walk, qkv[kQ]);
  PairJob& job = plan.job;
  plan.read_attention(qkv, tables, scale, log_sums);
  job.grad = plan.own("grad", grad);
  job.deltas = plan.statistics("deltas", deltas);
  job.out = plan.own("out", out);
  job.grad_own = plan.own("grad_q", grad_q);
  job.table_grads[0] = plan.table("grad_table_q", grad_table_q);
  job.table_grads[1] = plan.table("grad_table_v", grad_table_v);
  plan.run();
}

void pair_attention_key_grad(const WalkTensors& walk, const QkvTensors& qkv,
                             const QkvTensors& tables, double scale, const Tensor& grad,
                             const Tensor& log_sums, const Tensor& deltas, const Tensor& grad_k,
                             const Tensor& grad_v, const Tensor& grad_table_k) {
  Plan plan("pair_attention backward", PairStep::KeyGrad, walk, qkv[kQ]);
  PairJob& job = plan.job;
  plan.read_attention(qkv, tables, scale, log_sums);
  job.grad = plan.partner("grad", grad);
  job.deltas = plan.statistics("deltas", deltas);
  job.grad_own = plan.own("grad_k", grad_k);
  job.grad_v = plan.own("grad_v", grad_v);
  job.table_grads[0] = plan.table("grad_table_k", grad_table_k);
  plan.run();
}

}  // namespace mmsparse
