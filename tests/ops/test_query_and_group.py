import pytest
import torch

from mmsparse.ops import QueryAndGroup, ball_query
from mmsparse.ops.reference.grouping import group_around


def clouds(device, dtype=torch.float64):
    xyz = torch.rand(2, 40, 3, dtype=dtype)
    given = xyz, xyz[:, :7] + 0.01, torch.randn(2, 5, 40, dtype=dtype)
    return [tensor.to(device).requires_grad_() for tensor in given]


@pytest.mark.parametrize("radius", [None, 0.4])
def test_results_and_gradients_match_the_reference(radius, device):
    xyz, centres, features = inputs = clouds(device)
    group = QueryAndGroup(
        radius, 6, normalize_xyz=bool(radius), return_grouped_xyz=True, return_grouped_idx=True
    )
    *got, idx = group(*inputs)
    want = (
        group_around(xyz, centres, features, idx, radius or 1),
        group_around(xyz, 0 * centres, features, idx)[:, :3],
    )
    torch.testing.assert_close(got, want)
    grads = [torch.randn_like(result) for result in got]
    torch.testing.assert_close(*(torch.autograd.grad(way, inputs, grads) for way in (got, want)))


def test_gradcheck():
    group = QueryAndGroup(0.4, 3, normalize_xyz=True)
    assert torch.autograd.gradcheck(group, clouds("cpu"), fast_mode=True)


def test_offsets_keep_their_precision_beside_narrow_features(device):
    xyz, centres, features = clouds(device, torch.float32)
    group = QueryAndGroup(0.4, 6)
    with torch.autocast(device, torch.bfloat16):
        out = group(xyz + 1000, centres + 1000, features.bfloat16())
    assert torch.equal(out[:, :3], group(xyz + 1000, centres + 1000))


def test_uniform_sample_lists_the_distinct_neighbours_then_draws_evenly(device):
    xyz, centres, _ = clouds(device)
    group = QueryAndGroup(
        0.3, 2000, uniform_sample=True, return_unique_cnt=True, return_grouped_idx=True
    )
    _, counts, idx = group(xyz, centres)
    assert counts.dtype == xyz.dtype and idx.dtype == torch.int32 and counts.max() > 2
    found = ball_query(0, 0.3, 40, xyz, centres).flatten(0, 1).cpu()
    for row, count, hits in zip(
        idx.flatten(0, 1).cpu(), counts.flatten().int(), found, strict=True
    ):
        assert torch.equal(row[:count], hits.unique()) and torch.equal(row.unique(), hits.unique())
        assert row.unique(return_counts=True)[1].min() > 0.7 * 2000 / count


def test_no_centres(device):
    xyz, centres, features = clouds(device)
    out = QueryAndGroup(0.4, 6, uniform_sample=True)(xyz, centres[:, :0], features)
    assert out.shape == (2, 8, 0, 6) and not torch.autograd.grad(out.sum(), features)[0].any()


def test_impossible_requests_are_refused():
    xyz, centres, features = clouds("cpu")
    with pytest.raises(ValueError, match="needs uniform_sample"):
        QueryAndGroup(0.4, 6, return_unique_cnt=True)
    with pytest.raises(ValueError, match="needs a max_radius"):
        QueryAndGroup(None, 6, normalize_xyz=True)
    with pytest.raises(ValueError, match="nothing to group"):
        QueryAndGroup(0.4, 6, use_xyz=False)(xyz, centres)
    with pytest.raises(ValueError, match=r"features must have shape \(2, C, 40\)"):
        QueryAndGroup(0.4, 6)(xyz, centres, features.transpose(1, 2))
