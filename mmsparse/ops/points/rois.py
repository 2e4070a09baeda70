"""What a detector's second stage reads in and around its proposed boxes (RoIs), by mmcv's names.

A box is (x, y, z, dx, dy, dz, yaw), where z is its bottom. Nothing here waits for the device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..attention.vector import gather_rows
from ..ext_loader import ext
from ..runtime.arguments import check_rows, floats, int32s, reals, whole_number
from ..runtime.autograd import first_order
from ..runtime.library import operator


def _cells(out_size: int | Sequence[int]) -> list[int]:
    sizes = out_size if isinstance(out_size, Sequence) else [out_size] * 3
    if len(sizes) != 3:
        raise ValueError(f"out_size must be one number or three, got {out_size}")
    return list(sizes)


def _empty_lists(points: Tensor, boxes: Tensor, cells: Sequence[int], length: int) -> Tensor:
    return points.new_empty(*boxes.shape[:2], *cells, length, dtype=torch.int32)


@operator(_empty_lists, name="_roi_lists")
def _lists(points: Tensor, boxes: Tensor, cells: Sequence[int], length: int) -> Tensor:
    """(B, T, X, Y, Z, length) for each cell of each box: a count, and then its first points."""
    lists = _empty_lists(points, boxes, cells, length)
    ext.roi_lists(points, boxes, lists)
    return lists


def fill_roi_pooling(
    rois: Tensor,
    pts: Tensor,
    pts_feature: Tensor,
    argmax: Tensor,
    lists: Tensor,
    pooled: Tensor,
    average: bool,
) -> None:
    """`roiaware_pool3d` without autograd, for callers that allocate the results.

    `pooled` and the int32 `argmax`, which a mean leaves alone, are (R, X, Y, Z, C). The int32
    `lists` are (R, X, Y, Z, max_pts_per_voxel).
    """
    points, boxes = reals("pts", pts, ("N", 3)), reals("rois", rois, ("R", 7))
    ext.roi_lists(points[None], boxes[None], lists[None])
    features = reals("pts_feature", pts_feature, (len(points), "C"))
    wide = pooled.to(features.dtype)
    ext.roi_pool(lists, features, wide, None if average else argmax)
    pooled.copy_(wide)


def fill_roi_pooling_gradient(
    lists: Tensor, argmax: Tensor, grad: Tensor, grad_features: Tensor, average: bool
) -> None:
    """Writes the gradient (N, C) of the features, from what `fill_roi_pooling` gave."""
    grad = grad.to(torch.promote_types(grad.dtype, torch.float32)).contiguous()
    wide = grad_features.to(grad.dtype)
    ext.roi_pool_backward(lists, wide, grad, None if average else argmax)
    grad_features.copy_(wide)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, lists: Tensor, average: bool) -> Tensor:
        pooled = features.new_empty(*lists.shape[:-1], features.shape[1])
        winners = None if average else torch.empty_like(pooled, dtype=torch.int32)
        ext.roi_pool(lists, features, pooled, winners)
        ctx.shape = features.shape
        ctx.save_for_backward(lists, winners)
        return pooled

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        lists, winners = ctx.saved_tensors
        grad_features = grad.new_empty(ctx.shape)
        ext.roi_pool_backward(lists, grad_features, grad.contiguous(), winners)
        return grad_features, None, None


@operator(
    lambda rois, pts_feature, cells, **_: pts_feature.new_empty(
        rois.shape[0], *cells, pts_feature.shape[1]
    ),
    ("pts_feature",),
    name="roiaware_pool3d",
)
def _pooled(
    rois: Tensor, pts: Tensor, pts_feature: Tensor, cells: Sequence[int], length: int, mode: str
) -> Tensor:
    if mode not in ("max", "avg"):
        raise ValueError(f"mode must be 'max' or 'avg', got {mode!r}")
    points, boxes = reals("pts", pts, ("N", 3)), reals("rois", rois, ("R", 7))
    features = check_rows("pts_feature", pts_feature, len(points))
    cells = [whole_number("out_size", size, 1) for size in cells]
    lists = _lists(points[None], boxes[None], cells, whole_number("max_pts_per_voxel", length, 2))
    wide = features.to(torch.promote_types(features.dtype, torch.float32)).contiguous()
    return _Pool.apply(wide, lists[0], mode == "avg").to(features.dtype)


def roiaware_pool3d(
    rois: Tensor,
    pts: Tensor,
    pts_feature: Tensor,
    out_size: int | Sequence[int],
    max_pts_per_voxel: int = 128,
    mode: str = "max",
) -> Tensor:
    """Cuts each box into equal cells, and pools the features of the points in each cell.

    Args:
        rois: (R, 7) boxes as x, y, z, dx, dy, dz, yaw in radians. Here z is the **bottom**.
        pts: (N, 3) points.
        pts_feature: (N, C) features of the points. Only these get a gradient.
        out_size: X, Y and Z, the cells along the box's own axes, or one number for all three.
        max_pts_per_voxel: As in mmcv, a cell takes its first `max_pts_per_voxel - 1` points.
        mode: "max" or "avg". A maximum sends its gradient to the first point that attains it.

    Returns:
        (R, X, Y, Z, C) features, with zeros for an empty cell.
    """
    return _pooled(rois, pts, pts_feature, _cells(out_size), max_pts_per_voxel, mode)


def roipoint_pool3d(
    points: Tensor, point_features: Tensor, boxes3d: Tensor, num_sampled_points: int = 512
) -> tuple[Tensor, Tensor]:
    """Takes the first points of each box, and repeats them in turn if there are too few.

    Args:
        points: (B, N, 3) points.
        point_features: (B, N, C) features of the points.
        boxes3d: (B, T, 7) boxes as x, y, z, dx, dy, dz, yaw in radians. Here z is the **bottom**.
        num_sampled_points: S, the number of points for each box.

    Returns:
        The points and their features (B, T, S, 3 + C), and int32 flags (B, T). A box that holds no
        point has zeros, and the flag 1.
    """
    xyz = reals("points", points, ("B", "N", 3))
    batch, count = xyz.shape[:2]
    boxes = reals("boxes3d", boxes3d, (batch, "T", 7))
    features = floats("point_features", point_features, (batch, count, "C"))
    if isinstance(num_sampled_points, int):  # under torch.compile it may be a symbol
        whole_number("num_sampled_points", num_sampled_points, 1)
    lists = _lists(xyz, boxes, [1, 1, 1], num_sampled_points + 1).flatten(2)
    found = lists[..., :1]
    slots = torch.arange(num_sampled_points, device=xyz.device) % found.clamp(min=1)
    first_rows = torch.arange(batch, device=xyz.device).view(-1, 1, 1) * count
    rows = torch.where(found > 0, lists.gather(2, slots + 1) + first_rows, -1)
    dtype = torch.promote_types(points.dtype, features.dtype)
    with torch.autocast(xyz.device.type, enabled=False):
        both = torch.cat([points.to(dtype), features.to(dtype)], 2)
    pooled = gather_rows(both.flatten(0, 1), rows.flatten(0, 1))
    return pooled.view(*rows.shape, both.shape[2]), (found[..., 0] == 0).int()


@operator(
    lambda sample_num, center_xyz, **_: center_xyz.new_empty(
        center_xyz.shape[0], sample_num, dtype=torch.int32
    )
)
def voxel_query(
    max_range: Sequence[int],
    radius: float,
    sample_num: int,
    xyz: Tensor,
    center_xyz: Tensor,
    center_coords: Tensor,
    table: Tensor,
) -> Tensor:
    """Finds the first voxels within a radius of each centre, among the cells around its own.

    Cells are visited with x running fastest, so the order of the voxels' rows plays no part.

    Args:
        max_range: How many cells to look each way, along z, y and x.
        radius: Voxels further away than this are left out.
        sample_num: K, the number of neighbours of each centre.
        xyz: (N, 3) positions of the voxels of all samples.
        center_xyz: (P, 3) centres.
        center_coords: (P, 4) integer cells of the centres, as batch, z, y, x. They may lie outside
            the grid.
        table: (B, Z, Y, X) integers: each cell's row of `xyz`, or -1.

    Returns:
        (P, K) int32 rows of `xyz`. Spare slots repeat the first neighbour. A centre with none gets
        -1 and then zeros, as from a stacked `ball_query`.
    """
    if len(max_range) != 3:
        raise ValueError(f"max_range must be three numbers, for z, y and x, got {max_range}")
    voxels, centres = reals("xyz", xyz, ("N", 3)), reals("center_xyz", center_xyz, ("P", 3))
    if voxels.dtype is not centres.dtype:
        voxels, centres = voxels.double(), centres.double()
    if center_coords.dtype is torch.int64:  # `int32s` would move every negative cell to -1
        center_coords = center_coords.clamp(-(2**31), 2**31 - 1).int()
    coords = int32s("center_coords", center_coords, (len(centres), 4))
    rows = coords.new_empty(len(centres), whole_number("sample_num", sample_num))
    table = int32s("table", table, ("B", "Z", "Y", "X"))
    ext.voxel_query(voxels, centres, coords, table, *max_range, radius, rows)
    return rows


class RoIAwarePool3d(nn.Module):
    """`roiaware_pool3d` as a module.

    Args:
        out_size: The cells along a box's three axes, or one number for all.
        max_pts_per_voxel: A cell takes its first `max_pts_per_voxel - 1` points.
        mode: "max" or "avg".
    """

    def __init__(
        self, out_size: int | Sequence[int], max_pts_per_voxel: int = 128, mode: str = "max"
    ) -> None:
        super().__init__()
        self.out_size, self.max_pts_per_voxel, self.mode = out_size, max_pts_per_voxel, mode

    def forward(self, rois: Tensor, pts: Tensor, pts_feature: Tensor) -> Tensor:
        """Returns (R, X, Y, Z, C), from `rois` (R, 7), `pts` (N, 3) and `pts_feature` (N, C)."""
        return roiaware_pool3d(
            rois, pts, pts_feature, self.out_size, self.max_pts_per_voxel, self.mode
        )


class RoIPointPool3d(nn.Module):
    """`roipoint_pool3d` as a module.

    Args:
        num_sampled_points: The number of points for each box.
    """

    def __init__(self, num_sampled_points: int = 512) -> None:
        super().__init__()
        self.num_sampled_points = num_sampled_points

    def forward(
        self, points: Tensor, point_features: Tensor, boxes3d: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the points of each box (B, T, S, 3 + C), and which boxes are empty (B, T).

        Args:
            points: (B, N, 3) points.
            point_features: (B, N, C) features of the points.
            boxes3d: (B, T, 7) boxes, whose z is the bottom.
        """
        return roipoint_pool3d(points, point_features, boxes3d, self.num_sampled_points)
