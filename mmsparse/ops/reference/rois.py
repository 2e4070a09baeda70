"""RoI pooling and the voxel query, one box or centre at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .boxes import points_in_boxes_all
from .search import squared_distances


def _inside(points: Tensor, box: Tensor) -> Tensor:
    return points_in_boxes_all(points[None], box[None, None]).flatten().nonzero()[:, 0]


def roiaware_pool3d(
    rois: Tensor,
    pts: Tensor,
    pts_feature: Tensor,
    out_size: int | Sequence[int],
    max_pts_per_voxel: int = 128,
    mode: str = "max",
) -> Tensor:
    sizes = torch.tensor(out_size, device=pts.device).expand(3)
    pooled = pts_feature[:0].sum(0).repeat(len(rois), *sizes.tolist(), 1)
    for r, box in enumerate(rois.double()):
        rows = _inside(pts, box)
        (x, y, z), cos, sin = (pts[rows] - box[:3]).T, box[6].cos(), box[6].sin()
        local = torch.stack([x * cos + y * sin + box[3] / 2, y * cos - x * sin + box[4] / 2, z], 1)
        cells = (local / box[3:6] * sizes).nan_to_num(0).long().minimum(sizes - 1)
        for cell in cells.unique(dim=0):
            own = pts_feature[rows[(cells == cell).all(1)][: max_pts_per_voxel - 1]]
            pooled[r, cell[0], cell[1], cell[2]] = own.max(0)[0] if mode == "max" else own.mean(0)
    return pooled


def roipoint_pool3d(
    points: Tensor, point_features: Tensor, boxes3d: Tensor, num_sampled_points: int = 512
) -> tuple[Tensor, Tensor]:
    both = torch.cat([points, point_features], 2)
    pooled = both.new_zeros(*boxes3d.shape[:2], num_sampled_points, both.shape[2])
    empty = both.new_ones(boxes3d.shape[:2], dtype=torch.int32)
    for b, boxes in enumerate(boxes3d):
        for t, box in enumerate(boxes):
            if len(rows := _inside(points[b], box)):
                pooled[b, t] = both[b, rows.repeat(num_sampled_points)[:num_sampled_points]]
                empty[b, t] = 0
    return pooled, empty


def voxel_query(
    max_range: Sequence[int],
    radius: float,
    sample_num: int,
    xyz: Tensor,
    center_xyz: Tensor,
    center_coords: Tensor,
    table: Tensor,
) -> Tensor:
    cells, voxels = (table >= 0).nonzero(), table[table >= 0]
    reach = cells.new_tensor([0, *max_range])
    around = ((cells - center_coords[:, None]).abs() <= reach).all(2)
    near = squared_distances(center_xyz, xyz[voxels]) <= xyz.new_tensor(radius).square()
    out = table.new_zeros(len(center_xyz), sample_num, dtype=torch.int32)
    for slots, hits in zip(out, around & near, strict=True):
        if len(found := voxels[hits][:sample_num]):
            slots[:] = found[0]
            slots[: len(found)] = found
        else:
            slots[:1] = -1
    return out
