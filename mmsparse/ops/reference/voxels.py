"""The voxel ops, one point or one voxel at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor


def voxelization(
    points: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int = 35,
    max_voxels: int = 20000,
    deterministic: bool = True,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    given = [coors_range[:3], coors_range[3:], voxel_size]
    low, high, size = points.new_tensor(given, dtype=torch.float32)
    cells = ((points[:, :3] - low) / size).floor()
    inside = ((cells >= 0) & (cells < ((high - low) / size).round())).all(1, keepdim=True)
    cells = cells.where(inside, -1).flip(1).int()
    if max_points == -1 or max_voxels == -1:
        return cells
    groups: dict[tuple[int, ...], list[int]] = {}
    for point, cell in enumerate(cells.tolist()):
        if cell[0] >= 0:
            groups.setdefault(tuple(cell), []).append(point)
    kept = [members[:max_points] for members in groups.values()][:max_voxels]
    voxels = points.new_zeros((len(kept), max_points, points.shape[1]))
    for voxel, members in zip(voxels, kept, strict=True):
        voxel[: len(members)] = points[members]
    return voxels, cells[[members[0] for members in kept]], cells.new_tensor(list(map(len, kept)))


def voxelize(
    points: Tensor,
    batch_index: Tensor | None,
    voxel_size: Sequence[float],
    point_range: Sequence[float],
    max_points: int,
    max_voxels: int,
    batch_size: int,
    reduce: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    samples = []
    for b in range(batch_size):
        cloud = points if batch_index is None else points[batch_index == b]
        voxels, cells, counts = voxelization(cloud, voxel_size, point_range, max_points, max_voxels)
        samples.append((voxels, torch.nn.functional.pad(cells, (1, 0), value=b), counts))
        if batch_index is None:
            break
    voxels, coords, counts = map(torch.cat, zip(*samples, strict=True))
    if reduce == "mean":
        voxels = (voxels.double().sum(1) / counts[:, None]).to(points.dtype)
    return voxels, coords, counts


def dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce_type: str = "max"
) -> tuple[Tensor, Tensor]:
    distinct = coors[(coors >= 0).all(1)].unique(dim=0)
    rows = [feats[:0]]
    for cell in distinct:
        members = feats[(coors == cell).all(1)]
        if reduce_type == "max":
            rows.append(members.gather(0, members.argmax(0, keepdim=True)))
        else:
            rows.append(getattr(members.double(), reduce_type)(0, keepdim=True).to(feats.dtype))
    return torch.cat(rows), distinct
