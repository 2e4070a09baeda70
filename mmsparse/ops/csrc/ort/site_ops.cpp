// Ops that find sites and their neighbours.
#include "conv/conv.h"
#include "coords/coords.h"
#include "maps/maps.h"
#include "ort/ops.h"
#include "search/search.h"
#include "voxels/voxels.h"

namespace mmsparse::ort {
namespace {

template <class To, class From>
std::array<To, 3> xyz(const char* name, const std::vector<From>& values) {
  if (values.size() != 3) fail("the attribute ", name, " needs 3 values, got ", values.size());
  return {To(values[0]), To(values[1]), To(values[2])};
}

Kernel voxelize(const Attributes& attributes) {
  const Triple low = xyz<float>("low", attributes.reals("low"));
  const Triple size = xyz<float>("size", attributes.reals("size"));
  const Extents extents = xyz<int>("extents", attributes.integers("extents", 1));
  const int max_points = attributes.integer("max_points", 1);
  const bool pads = attributes.flag("pad");
  if (std::min({size[0], size[1], size[2]}) <= 0) fail("the attribute size must be positive");
  return [=](Run& run) {
    const Tensor& points = run.input(0);
    const int64_t count = points.shape[0];
    const Tensor coords = run.scratch(DType::Int32, {count, 4});
    const Tensor starts = run.scratch(DType::Int32, {count});
    const Tensor counts = run.scratch(DType::Int32, {count});
    const Tensor members = run.scratch(DType::Int32, {count});
    const Tensor total = run.scratch(DType::Int32, {1});
    group_points(points, {}, low, size, extents, 1, max_points, INT_MAX, coords, starts, counts,
                 members, total);
    const int64_t rows = run.read<int>(total)[0];
    const int64_t width = points.shape[1];
    const Tensor out = run.output(0, pads ? Sizes{rows, max_points, width} : Sizes{rows, width});
    reduce_groups(points, members, part_of(starts, 0, {rows}), part_of(counts, 0, {rows}), {},
                  pads ? "pad" : "mean", out, {});
    const Tensor sites = run.output(1, {rows, 4}), points_each = run.output(2, {rows});
    run.copy(sites.data, coords.data, bytes_of(sites));
    run.copy(points_each.data, counts.data, bytes_of(points_each));
  };
}

Kernel reach_sites(const Attributes& attributes) {
  const Ints stride = attributes.integers("stride", 1);
  const bool divide = attributes.flag("divide");
  const int fan_out = attributes.integer("fan_out", 1, kMaxVolume);
  return [=](Run& run) {
    const Tensor &coords = run.input(0), &offsets = run.input(1), &extents = run.input(2);
    const int64_t volume = std::min(offsets.shape[0], kMaxVolume);
    const int64_t words = ceil_div(coords.shape[0] * volume, 32), most = coords.shape[0] * fan_out;
    const Tensor ranking = run.scratch(DType::Int32, {2 * words + 2});
    rank_sites(coords, {}, offsets, stride, divide, {}, most, {}, ranking, extents);
    const int64_t rows = run.read<int>(part_of(ranking, 2 * words, {1}))[0];
    if (rows > most) fail("a row reaches more sites than the fan_out of ", fan_out);
    write_sites(coords, offsets, stride, divide, ranking, run.output(0, {rows, coords.shape[1]}),
                run.has_output(1) ? run.output(1, {rows}) : Tensor{});
  };
}

Kernel index_sites(const Attributes&) {
  return [](Run& run) {
    int64_t entries = 1;
    while (entries <= 3 * run.input(0).shape[0]) entries *= 2;
    build_index(run.input(0), {}, {}, run.output(0, {entries + 1}));
  };
}

Kernel find_neighbours(const Attributes& attributes) {
  const Ints stride = attributes.integers("stride", 1);
  const bool divide = attributes.flag("divide");
  const int mode = attributes.integer("mode", 0, int(Lookup::Scatter));
  return [=](Run& run) {
    const Tensor &queries = run.input(0), &sites = run.input(1), &offsets = run.input(3);
    const int64_t rows = (Lookup(mode) == Lookup::Scatter ? sites : queries).shape[0];
    neighbor_table(queries, {}, offsets, stride, divide, sites, run.input(2), mode,
                   run.output(0, {rows, offsets.shape[0]}));
  };
}

Kernel transpose(const Attributes&) {
  return [](Run& run) {
    transpose_table(run.input(0), {}, run.output(0, {run.count(1), run.input(0).shape[1]}));
  };
}

// As KernelMap does, and with its limits. A result that would not pay is empty.
Kernel order_rows(const Attributes& attributes) {
  constexpr int kSegmentRows = 1 << 18, kLeastRowsToSortFully = 1 << 17;
  constexpr int64_t kLeastWorkToSort = 60'000'000, kLeastOutputToList = 3'500'000;
  const bool symmetric = attributes.flag("symmetric"), half = attributes.flag("half");
  const int channels = attributes.integer("channels", 0, 2 * kMaxChannels);
  const int outputs = attributes.integer("outputs", 0, kMaxChannels);
  return [=](Run& run) {
    const Tensor& table = run.input(0);
    const int64_t rows = table.shape[0], volume = table.shape[1];
    const bool sorts = run.on_cuda() && volume > 1 && rows * volume * channels >= kLeastWorkToSort;
    const bool lists = sorts && symmetric && half && rows * outputs >= kLeastOutputToList;
    const Tensor halves{nullptr, 0, table.device, DType::Float16};
    const Tensor order = run.output(0, {sorts ? rows : 0});
    const Tensor tiles = run.output(1, {lists ? tile_list_words(halves, table) : 0});
    const bool thorough = volume != 27 || (symmetric && rows >= kLeastRowsToSortFully);
    if (sorts) row_order(table, {}, kSegmentRows, thorough ? 3 : 1 + symmetric, order);
    if (tiles.numel()) tile_lists(table, {}, order, tiles);
  };
}

Kernel nearest_points(const Attributes& attributes) {
  const int k = attributes.integer("k", 1, 1024);
  return [=](Run& run) {
    const Tensor& xyz = run.input(0);
    const int64_t count = xyz.shape[0];
    const Tensor cloud = part_of(xyz, 0, {1, count, xyz.shape[1]});
    const auto slots = [&](int i) { return part_of(run.output(i, {count, k}), 0, {1, count, k}); };
    nearest_neighbours(cloud, {}, cloud, {}, INFINITY, slots(0), slots(1));
  };
}

}  // namespace

std::vector<Op> site_ops() {
  const Port coords{"coords", kInt32, 2}, sites{"sites", kInt32, 2}, table{"table", kInt32, 2};
  const Port offsets{"offsets", kInt32, 2}, index{"index", kInt64, 1};
  return {
      {"Voxelize",
       {{"points", kFloat32, 2}},
       {{"features", kFloat32, kAny}, sites, {"counts", kInt32, 1}},
       voxelize},
      {"ReachSites",
       {coords, offsets, {"extents", kInt32, 2, Port::Optional}},
       {sites, {"first", kInt64, 1, Port::Optional}},
       reach_sites},
      {"IndexSites", {sites}, {index}, index_sites},
      {"NeighbourTable", {{"queries", kInt32, 2}, sites, index, offsets}, {table}, find_neighbours},
      {"TransposeTable", {table, {"rows", kInt64, kAny, Port::OnHost}}, {table}, transpose},
      {"OrderRows", {table}, {{"order", kInt32, 1}, {"tiles", kInt32, 1}}, order_rows},
      {"NearestPoints",
       {{"xyz", kFloat32, 2}},
       {table, {"distances", kFloat32, 2}},
       nearest_points},
  };
}

}  // namespace mmsparse::ort
