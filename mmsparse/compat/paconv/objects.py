"""`cuda_lib.functional`, in which every point is a centre and its neighbours are merged."""

import torch
from torch import Tensor

from ... import ops


def _by_neighbour(score: Tensor, points: Tensor, centres: Tensor, knn_idx: Tensor) -> Tensor:
    """(B, O, N, K). Our op finds the centre in a first column, which `knn_idx` may lack."""
    own = torch.arange(knn_idx.shape[1], device=knn_idx.device).expand(len(knn_idx), -1)
    indices = torch.cat([own[..., None], knn_idx], 2)
    score = torch.nn.functional.pad(score, (0, 0, 1, 0))
    return ops.assign_score_withk(score, points, centres, indices)[..., 1:]


def assign_score_withk(
    score: Tensor,
    point_input: Tensor,
    center_input: Tensor,
    knn_idx: Tensor,
    aggregate: str = "sum",
) -> Tensor:
    """(B, O, N): the sum over neighbours of their mixed features less the centre's."""
    if aggregate != "sum":
        raise ValueError(
            f"PAConv's own kernel has no working aggregate but 'sum', got {aggregate!r}"
        )
    return _by_neighbour(score, point_input, center_input, knn_idx).sum(3)


def assign_score_withk_halfkernel(
    score: Tensor, point_input: Tensor, knn_idx: Tensor, aggregate: str = "sum"
) -> Tensor:
    """The same of twice the neighbour less the centre. "max" is never below 0."""
    mixed = _by_neighbour(score, 2 * point_input, point_input, knn_idx)
    if aggregate == "max":
        return mixed.max(3).values.relu()
    return {"sum": torch.sum, "avg": torch.mean}[aggregate](mixed, 3)
