"""Hungarian matching, by keeping the cheapest way to fill each set of the smaller side."""

import math

import torch
from torch import Tensor


def linear_assignment(costs: Tensor, counts: Tensor | None = None) -> Tensor:
    """The work doubles with each item of the smaller side."""
    columns = torch.full(costs.shape[:2], -1)
    for sample, matrix in enumerate(costs):
        if counts is not None:
            matrix = matrix[:, : max(int(counts[sample]), 0)]
        wide = matrix.shape[0] < matrix.shape[1]
        for pair in _cheapest_pairs(matrix.T if wide else matrix):
            row, column = pair[::-1] if wide else pair
            columns[sample, row] = column
    return columns


def _cheapest_pairs(tall: Tensor) -> list[tuple[int, int]]:
    # By set of columns: how many costs are not finite, the sum of the others, and the pairs.
    best: dict[frozenset[int], tuple[int, float, list[tuple[int, int]]]] = {frozenset(): (0, 0, [])}
    for row, costs in enumerate(tall.tolist()):
        for taken, (faults, total, pairs) in list(best.items()):
            for column in set(range(len(costs))) - taken:
                finite, filled = math.isfinite(costs[column]), taken | {column}
                added = costs[column] if finite else 0
                way = faults + (not finite), total + added, [*pairs, (row, column)]
                best[filled] = min(way, best.get(filled, way))
    return best[frozenset(range(tall.shape[1]))][2]
