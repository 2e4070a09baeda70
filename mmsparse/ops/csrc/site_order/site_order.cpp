#include "site_order/site_order.h"

#include <algorithm>
#include <climits>

#include "common/call.h"

namespace mmsparse {

void sort_sites(const Tensor& coords, const Tensor& count, const std::vector<int64_t>& bounds,
                const Tensor& out) {
  Call call("sort_sites", coords);
  SiteOrderJob job{};
  job.columns = call.at_most(bounds.size(), SiteOrderJob::kMaxColumns, "columns");
  call.expect("coords", coords, DType::Int32, {kAny, job.columns});
  call.expect("out", out, DType::Int32, {coords.shape[0], job.columns});
  job.rows = call.rows(coords, count);
  for (int column = 0; column < job.columns; ++column) {
    const int64_t bound = bounds[column];
    call.check(bound >= 0 && bound <= INT_MAX, "an extent of ", bound, " is not an int32");
    job.extents[column] = uint32_t(std::max<int64_t>(bound, 1));
  }
  if (!out.numel()) return;
  for (int end = job.columns; end > 0;) {
    SortPass pass{end, end, 1};
    int64_t keys = 1;
    while (pass.first > 0 && keys * job.extents[pass.first - 1] <= int64_t(1) << 32)
      keys *= job.extents[--pass.first];
    while (int64_t(1) << pass.bits < keys) ++pass.bits;
    job.passes[job.pass_count++] = pass;
    end = pass.first;
  }
  job.coords = coords.as<int>();
  job.out = out.as<int>();
  const int rows = job.rows.capacity;
  void* workspace = call.scratch(MMS_IF_CUDA(call, cuda::site_order_workspace_bytes(rows),
                                             cpu::site_order_workspace_bytes(rows)));
  MMS_RUN(call, sort_sites, job, workspace);
}

}  // namespace mmsparse
