import math

import pytest
import torch

from mmsparse.ops import linear_assignment
from mmsparse.ops.reference import assignment as reference


def totals(costs, columns):
    """For each sample, how many chosen costs are not finite, and the sum of the others."""
    for row in columns:
        assert len(row[row >= 0].unique()) == (row >= 0).sum()
    chosen = costs.gather(2, columns.clamp(min=0)[..., None])[..., 0].where(columns >= 0, 0)
    return (~chosen.isfinite()).sum(1).tolist(), chosen.nan_to_num(0, 0, 0).sum(1).tolist()


@pytest.mark.parametrize("shape", [(1, 1), (6, 6), (4, 7), (7, 4), (70, 5), (5, 70)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equals_reference(shape, dtype, device):
    # A shared part makes the rows compete, so that paths are long.
    costs = (torch.randn(6, *shape) + 3 * torch.randn(6, 1, shape[1])).to(dtype)
    for counts in None, torch.tensor([-1, 0, 1, 3, shape[1], 999]):
        found = linear_assignment(costs.to(device), None if counts is None else counts.to(device))
        assert torch.equal(found.cpu(), reference.linear_assignment(costs, counts))


@pytest.mark.parametrize("shape", [(5, 5), (4, 9), (40, 5)])
def test_ties_and_costs_that_are_not_finite(shape, device):
    values = torch.tensor([-2, 0, 1, 1, 3, math.nan, math.inf, -math.inf, math.nan])
    costs = values[torch.randint(len(values), (20, *shape))]
    costs[0], costs[1], costs[2, :, 1] = math.nan, 0, math.inf
    found = linear_assignment(costs.to(device)).cpu()
    assert (found >= 0).sum(1).eq(min(shape)).all()
    assert totals(costs, found) == totals(costs, reference.linear_assignment(costs))
    assert torch.equal(found, linear_assignment(costs))


def test_sums_that_overflow_still_pair_every_row(device):
    values = torch.tensor([1.7e308, -1.7e308, math.nan, 0], dtype=torch.float64)
    found = linear_assignment(values[torch.randint(4, (9, 40, 40))].to(device))
    assert found.sort().values.cpu().eq(torch.arange(40)).all()


def test_large_problem_with_a_known_answer(device):
    # Products of positive numbers are least where the largest meets the smallest.
    first, second = torch.randperm(150) + 1, torch.randperm(150) + 1
    found = linear_assignment((first[:, None] * second)[None].float().to(device))
    assert torch.equal(second[found[0].cpu()], 151 - first)


def test_empty_sides_views_and_half(device):
    assert linear_assignment(torch.ones(2, 3, 0, device=device)).tolist() == [[-1] * 3] * 2
    assert linear_assignment(torch.ones(2, 0, 3, device=device)).shape == (2, 0)
    costs = torch.tensor([[[4.0, 2], [1, 0], [4, 5]]], device=device, requires_grad=True)
    assert linear_assignment(costs.half().mT).tolist() == [[1, 0]]


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"costs must have shape \(B, N, M\)"):
        linear_assignment(torch.ones(3, 3))
    with pytest.raises(ValueError, match=r"counts must have shape \(2,\)"):
        linear_assignment(torch.ones(2, 3, 3), torch.tensor([1]))
    with pytest.raises(ValueError, match="at most 4096 pairs"):
        linear_assignment(torch.ones(0, 4097, 5000))
