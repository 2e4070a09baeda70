import pytest
import torch

from mmsparse.ops import neighbour_max
from mmsparse.ops.reference import grouping as reference


def arguments(sources, centres, slots, channels):
    features, weight, bias = (
        torch.randn(shape, dtype=torch.float64).requires_grad_()
        for shape in ((sources, channels), (channels, 3), (channels,))
    )
    rows = torch.randint(-2, sources + 2, (centres, slots))
    return features, rows, torch.randn(centres, slots, 3).double(), weight, bias


def outcome(function, given):
    out = function(*given)
    grad = torch.arange(out.numel()).view(out.shape).cos().to(out)
    found = torch.autograd.grad(out, [one for one in given if one.requires_grad], grad)
    return [one.cpu().double() for one in (out, *found)]


@pytest.mark.parametrize("sizes", [(9, 300, 16, 32), (50, 7, 1, 5), (0, 4, 3, 2), (6, 0, 3, 2)])
def test_equals_reference(sizes, device):
    given = arguments(*sizes)
    found = outcome(neighbour_max, [one.to(device) for one in given])
    torch.testing.assert_close(found, outcome(reference.neighbour_max, given))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrow_features_keep_their_type(dtype, device):
    features, rows, *others = arguments(20, 40, 8, 8)
    features, others = features.to(dtype), [one.float() for one in others]
    given = [one.to(device) for one in (features, rows, *others)]
    assert neighbour_max(*given).dtype is dtype
    want = outcome(reference.neighbour_max, [features.float(), rows, *others])
    most = max(8 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(outcome(neighbour_max, given), want, rtol=most, atol=most)


def test_nan_shows_only_where_it_is_a_neighbour(device):
    features = torch.tensor([[1.0], [torch.nan], [3.0], [torch.nan]], device=device)
    rows = torch.tensor([[0, 1, 2], [0, 2, 2], [-1, -1, -1]], device=device)
    zeros = torch.zeros(3, 3, 3, device=device)
    out = neighbour_max(features.requires_grad_(), rows, zeros, zeros[0, :1], features.new_ones(1))
    assert out[0].isnan() and out[1:, 0].tolist() == [4, 1]
    assert torch.autograd.grad(out[1:].sum(), features)[0][:, 0].tolist() == [0, 0, 1, 0]


def test_bad_arguments():
    features, rows, offsets, weight, bias = arguments(5, 4, 3, 2)
    with pytest.raises(ValueError, match=r"offsets must have shape \(4, 3, 3\)"):
        neighbour_max(features, rows, offsets[:, :2], weight, bias)
    with pytest.raises(ValueError, match=r"weight must have shape \(2, 3\)"):
        neighbour_max(features, rows, offsets, weight.T, bias)
    with pytest.raises(ValueError, match="at least one slot"):
        neighbour_max(features, rows[:, :0], offsets[:, :0], weight, bias)
