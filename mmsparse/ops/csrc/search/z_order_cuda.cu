#include "search/z_order.cuh"

namespace mmsparse::cuda {
namespace {

constexpr int kTile = 1024;  // points that a block sorts
constexpr int kWays = 8;     // runs that a pass merges
constexpr int kBoxBlock = kWarp * kWarp;

// Byte offsets into the workspace, which begins with the sorted points.
struct Layout {
  int64_t spare, boxes, starts, bytes;

  explicit Layout(const Points& points) {
    const int64_t rows = points.clouds.rows;
    const int64_t point =
        points.dtype == DType::Float64 ? sizeof(Point<double>) : sizeof(Point<float>);
    spare = round_up(rows * point, 256);
    boxes = 2 * spare;
    starts = boxes + (rows / (kWarp - 1) + 2 * kMaxBoxLevels) * 2 * point;
    bytes = starts + 2 * (points.clouds.count + int64_t(1)) * sizeof(int);
  }
};

// Two blocks, each of which takes a running maximum of clamped offsets.
__global__ void safe_starts_kernel(Clouds points, Clouds partners, int* starts) {
  __shared__ int highest[kBlock];
  const Clouds clouds = blockIdx.x ? partners : points;
  starts += blockIdx.x * (clouds.count + 1);
  const auto end_of = [&](int cloud) {
    const int64_t end = cloud + 1 < clouds.count ? clouds.stated_end(cloud) : clouds.rows;
    return int(end < 0 ? 0 : end < clouds.rows ? end : clouds.rows);
  };
  const int share = ceil_div(clouds.count, kBlock);
  const int first = threadIdx.x * share, last = min(first + share, clouds.count);
  int end = 0;
  for (int cloud = first; cloud < last; ++cloud) end = max(end, end_of(cloud));
  highest[threadIdx.x] = end;
  __syncthreads();
  if (first >= last) return;
  end = 0;
  for (int thread = 0; thread < threadIdx.x; ++thread) end = max(end, highest[thread]);
  if (first == 0) starts[0] = 0;
  for (int cloud = first; cloud < last; ++cloud) starts[cloud + 1] = end = max(end, end_of(cloud));
}

// A bitonic network whose comparisons all point one way, so those across clouds can be left out.
template <class T>
__global__ void __launch_bounds__(kTile / 2)
    sort_tiles_kernel(const void* xyz, int rows, SafeClouds clouds, Point<T>* out) {
  __shared__ Point<T> tile[kTile];
  __shared__ int cloud_ends[kTile];
  const int first = blockIdx.x * kTile, count = min(kTile, rows - first);
  for (int i = threadIdx.x; i < count; i += kTile / 2) {
    tile[i] = read_canonical<T>(xyz, first + i);
    cloud_ends[i] = clouds.rows_of(clouds.cloud_of(first + i)).end - first;
  }
  for (int half = 1; half < count; half *= 2) {
    for (int step = half; step; step /= 2) {
      __syncthreads();
      const int low = 2 * threadIdx.x - (threadIdx.x & (step - 1));
      const int high = step == half ? low ^ (2 * half - 1) : low + step;
      if (low >= count || high >= cloud_ends[low]) continue;
      const Point<T> a = load_point(tile + low), b = load_point(tile + high);
      if (z_before(b, a)) tile[low] = b, tile[high] = a;
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += kTile / 2) out[first + i] = load_point(tile + i);
}

// Each point counts those of its cloud that come before it in each run. The searches of the runs
// go in step, so that their loads overlap.
template <class T>
__global__ void merge_runs_kernel(const Point<T>* __restrict__ in, int rows, SafeClouds clouds,
                                  int run, Point<T>* __restrict__ out) {
  const int at = int(item_index());
  if (at >= rows) return;
  const Span cloud = clouds.rows_of(clouds.cloud_of(at));
  const Point<T> point = load_point(in + at);
  const int own = at / run % kWays;
  const auto border = [&](int way) {
    const int64_t row = int64_t(at / run - own + way) * run;
    return int(row < cloud.begin ? cloud.begin : row < cloud.end ? row : cloud.end);
  };
  int low[kWays], high[kWays], open = 0;
  int64_t place = border(0);
  MMS_UNROLL
  for (int way = 0; way < kWays; ++way) {
    place -= border(way);
    low[way] = way == own ? at : border(way);
    high[way] = way == own ? at : border(way + 1);
    open |= high[way] - low[way];
  }
  for (; open; open /= 2) {
    Point<T> probes[kWays];
    MMS_UNROLL
    for (int way = 0; way < kWays; ++way)
      probes[way] = load_point(in + (low[way] < high[way] ? (low[way] + high[way]) / 2 : at));
    MMS_UNROLL
    for (int way = 0; way < kWays; ++way) {
      if (low[way] == high[way]) continue;
      const int middle = (low[way] + high[way]) / 2;
      if (z_before(probes[way], point))
        low[way] = middle + 1;
      else
        high[way] = middle;
    }
  }
  MMS_UNROLL
  for (int way = 0; way < kWays; ++way) place += low[way];
  out[place] = point;
}

// Two levels of boxes over `count` items of `stride` corners: 1 for points and 2 for boxes.
template <class T>
__global__ void __launch_bounds__(kBoxBlock)
    boxes_kernel(const Point<T>* corners, int stride, int count, Box<T>* lower, Box<T>* upper) {
  __shared__ Box<T> of_warps[kWarp];
  const int item = blockIdx.x * kBoxBlock + threadIdx.x;
  Box<T> box = Box<T>::empty();
  if (item < count)
    box.cover(load_point(corners + item * stride), load_point(corners + (item + 1) * stride - 1));
  box.cover_warp();
  if (lane_index() == 0) {
    of_warps[threadIdx.x / kWarp] = box;
    if (item < count) lower[item / kWarp] = box;
  }
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  box = of_warps[threadIdx.x];
  box.cover_warp();
  if (threadIdx.x == 0) upper[blockIdx.x] = box;
}

}  // namespace

int64_t search_workspace_bytes(const Points& points) { return Layout(points).bytes; }

template <class T>
SortedClouds<T> sort_clouds(const Context& context, const Points& points, const Clouds& partners,
                            char* workspace) {
  const Layout layout(points);
  const int rows = points.clouds.rows, count = points.clouds.count;
  int* starts = reinterpret_cast<int*>(workspace + layout.starts);
  const bool packed = points.clouds.packed;
  if (packed)
    safe_starts_kernel<<<2, kBlock, 0, stream_of(context)>>>(points.clouds, partners, starts);
  const SafeClouds clouds{count, packed ? -1 : rows / count, starts};

  auto* sorted = reinterpret_cast<Point<T>*>(workspace);
  auto* spare = reinterpret_cast<Point<T>*>(workspace + layout.spare);
  if (rows)
    sort_tiles_kernel<<<ceil_div(rows, kTile), kTile / 2, 0, stream_of(context)>>>(points.xyz, rows,
                                                                                   clouds, sorted);
  for (int64_t run = kTile; run < rows; run *= kWays) {
    if (!packed && run % clouds.size == 0) break;  // no cloud spans two runs
    launch_items(context, merge_runs_kernel<T>, rows, sorted, rows, clouds, int(run), spare);
    std::swap(sorted, spare);
  }
  return {clouds,
          {count, packed ? -1 : partners.rows / count, starts + count + 1},
          sorted,
          spare,
          reinterpret_cast<Box<T>*>(workspace + layout.boxes)};
}

template <class T>
BoxLevels build_boxes(const Context& context, const SortedClouds<T>& sorted, int rows) {
  BoxLevels levels{};
  const Point<T>* corners = sorted.points;
  for (int level = 0, count = rows, used = 0; count > (level ? kWarp : 0); level += 2) {
    const int lower = used, upper = lower + ceil_div(count, kWarp);
    const int blocks = ceil_div(count, kBoxBlock);
    boxes_kernel<<<blocks, kBoxBlock, 0, stream_of(context)>>>(
        corners, level ? 2 : 1, count, sorted.boxes + lower, sorted.boxes + upper);
    levels.first[level] = lower;
    if (level + 1 < kMaxBoxLevels) levels.first[level + 1] = upper;
    corners = &sorted.boxes[upper].low;
    count = blocks;
    used = upper + blocks;
  }
  return levels;
}

template SortedClouds<float> sort_clouds(const Context&, const Points&, const Clouds&, char*);
template SortedClouds<double> sort_clouds(const Context&, const Points&, const Clouds&, char*);
template BoxLevels build_boxes(const Context&, const SortedClouds<float>&, int);
template BoxLevels build_boxes(const Context&, const SortedClouds<double>&, int);

}  // namespace mmsparse::cuda
