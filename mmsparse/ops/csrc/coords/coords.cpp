#include "coords/coords.h"

#include <climits>

#include "common/call.h"
#include "common/primitives.h"

namespace mmsparse {
namespace {

constexpr int64_t kMaxEntries = int64_t(1) << 31;

Coords read_coords(const Call& call, const char* name, const Tensor& coords,
                   int64_t columns = kAny) {
  call.expect(name, coords, DType::Int32, {kAny, columns});
  call.check(coords.shape[1] >= 2 && coords.shape[1] <= kMaxColumns, name,
             " must hold a batch index and 1 to ", kMaxColumns - 1, " axes, got ", coords.shape[1],
             " columns");
  return {coords.as<int>(), int(coords.shape[1])};
}

Bounds read_bounds(const Call& call, const Ints& extents, int columns) {
  Bounds bounds;
  bounds.limited = !extents.empty();
  call.check(!bounds.limited || int(extents.size()) == columns, "coords have ", columns,
             " columns, but ", extents.size(), " bounds were given");
  for (size_t j = 0; j < extents.size(); ++j) {
    call.check(extents[j] >= 0 && extents[j] <= INT_MAX, "an extent of ", extents[j],
               " is not an int32");
    bounds.extent[j] = int(extents[j]);
  }
  return bounds;
}

Rule read_rule(const Call& call, const Tensor& offsets, const Ints& stride, bool divide,
               const Tensor& coords) {
  const int axes = int(coords.shape[1]) - 1;
  call.expect("offsets", offsets, DType::Int32, {kAny, axes});
  const int volume = call.kernel_volume(offsets.shape[0]);
  call.check(coords.shape[0] * volume <= kMaxTableSize, coords.shape[0], " sites times ", volume,
             " kernel offsets are more than the limit of ", kMaxTableSize);
  call.check(int(stride.size()) == axes, "stride needs ", axes, " values, got ", stride.size());
  Rule rule{offsets.as<int>(), volume, axes, divide};
  for (int j = 0; j < axes; ++j) {
    call.check(stride[j] >= 1 && stride[j] <= INT_MAX, "stride must be positive, got ", stride[j]);
    rule.stride[j + 1] = int(stride[j]);
  }
  return rule;
}

SiteIndex read_index(const Call& call, const Tensor& index, int64_t rows) {
  call.expect("index", index, DType::Int64, {kAny});
  const int64_t entries = index.shape[0] - 1;
  call.check(entries > rows && entries <= kMaxEntries && !(entries & (entries - 1)),
             "index does not fit these ", rows, " sites");
  return {index.as<SiteIndex::Entry>(), uint32_t(entries - 1)};
}

SitesJob read_sites_job(const Call& call, const Tensor& coords, const Tensor& count,
                        const Tensor& offsets, const Ints& stride, bool divide,
                        const Tensor& ranking) {
  SitesJob job{};
  job.coords = read_coords(call, "coords", coords);
  job.rows = call.rows(coords, count);
  job.rule = read_rule(call, offsets, stride, divide, coords);
  job.words = int(ceil_div(coords.shape[0] * job.rule.volume, 32));
  call.expect("ranking", ranking, DType::Int32, {2 * int64_t(job.words) + 2});
  job.owners = ranking.as<uint32_t>();
  job.ranks = ranking.as<int>() + job.words;
  return job;
}

}  // namespace

void build_index(const Tensor& coords, const Tensor& count, const Ints& bounds,
                 const Tensor& index) {
  Call call("build_index", coords);
  const IndexJob job{read_coords(call, "coords", coords), call.rows(coords, count),
                     read_bounds(call, bounds, int(coords.shape[1])),
                     read_index(call, index, coords.shape[0])};
  MMS_RUN(call, build_index, job);
}

void neighbor_table(const Tensor& queries, const Tensor& count, const Tensor& offsets,
                    const Ints& stride, bool divide, const Tensor& sites, const Tensor& index,
                    int mode, const Tensor& table) {
  Call call("neighbor_table", queries);
  const LookupJob job{read_coords(call, "queries", queries),
                      read_coords(call, "sites", sites, queries.shape[1]),
                      call.rows(queries, count),
                      call.rows(sites).capacity,
                      read_rule(call, offsets, stride, divide, queries),
                      read_index(call, index, sites.shape[0]),
                      Lookup(mode),
                      table.as<int>()};
  call.check(mode >= 0 && mode <= int(Lookup::Scatter), "unknown mode");
  call.check(
      job.mode != Lookup::Mirror || (queries.shape[0] == sites.shape[0] && job.rule.volume % 2),
      "only a set's own kernel of odd volume can be mirrored");
  call.check(job.cells() <= kMaxTableSize, "the table would have more than ", kMaxTableSize,
             " cells");
  call.expect("table", table, DType::Int32, {job.cells() / job.rule.volume, job.rule.volume});
  MMS_RUN(call, neighbor_table, job);
}

void rank_sites(const Tensor& coords, const Tensor& count, const Tensor& offsets,
                const Ints& stride, bool divide, const Ints& bounds, int64_t most,
                const Tensor& index, const Tensor& ranking, const Tensor& extents) {
  Call call("rank_sites", coords);
  SitesJob job = read_sites_job(call, coords, count, offsets, stride, divide, ranking);
  job.bounds = read_bounds(call, bounds, job.coords.columns);
  call.expect_optional("extents", extents, DType::Int32, {kAny, job.rule.axes});
  job.extents = extents.as<int>();
  job.samples = extents ? call.rows(extents).capacity : 0;
  if (index) job.fault = read_index(call, index, coords.shape[0]).entries + (index.shape[0] - 1);
  call.check(most >= 0 && most <= kMaxTableSize, "cannot hold ", most, " sites");
  most = std::min(most, coords.shape[0] * job.rule.volume);
  int64_t entries = 32;
  while (entries < most + most / 4 && entries < kMaxEntries) entries *= 2;
  const int64_t index_bytes = entries * sizeof(SiteIndex::Entry);
  char* scratch =
      call.scratch(index_bytes + MMS_IF_CUDA(call, cuda::scan_workspace_bytes(job.words + 1), 0));
  job.index = {reinterpret_cast<SiteIndex::Entry*>(scratch), uint32_t(entries - 1)};
  MMS_RUN(call, rank_sites, job, scratch + index_bytes);
}

void write_sites(const Tensor& coords, const Tensor& offsets, const Ints& stride, bool divide,
                 const Tensor& ranking, const Tensor& out, const Tensor& first) {
  Call call("write_sites", coords);
  const SitesJob job = read_sites_job(call, coords, {}, offsets, stride, divide, ranking);
  const SitesOutput output{read_coords(call, "out", out, coords.shape[1]), call.rows(out).capacity,
                           first.as<int64_t>()};
  call.expect_optional("first", first, DType::Int64, {out.shape[0]});
  MMS_RUN(call, write_sites, job, output);
}

void corner_table(const Tensor& points, const Tensor& sites, const Tensor& index, const Ints& step,
                  const Tensor& rows, const Tensor& weights) {
  Call call("corner_table", points);
  const int64_t axes = step.size();
  call.check(axes >= 1 && axes < kMaxColumns, "there must be 1 to ", kMaxColumns - 1, " axes, got ",
             axes);
  const DType dtype = accumulator_of(points.dtype);
  call.expect("points", points, dtype, {kAny, 1 + axes});
  call.expect("coords", sites, DType::Int32, {kAny, 1 + axes});
  const SiteIndex site_index = read_index(call, index, sites.shape[0]);
  call.expect("rows", rows, DType::Int32, {points.shape[0], int64_t(1) << axes});
  call.expect("weights", weights, dtype, {points.shape[0], int64_t(1) << axes});
  CornerJob job{points.data,
                dtype == DType::Float64,
                call.rows(points).capacity,
                call.rows(sites).capacity,
                {sites.as<int>(), int(1 + axes)},
                site_index,
                {},
                rows.as<int>(),
                weights.data};
  for (int j = 0; j < axes; ++j) {
    call.check(step[j] >= 1 && step[j] <= INT_MAX, "step must be a positive int32, got ", step[j]);
    job.step[j + 1] = int(step[j]);
  }
  MMS_RUN(call, corner_table, job);
}

}  // namespace mmsparse
