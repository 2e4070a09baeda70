import pytest
import torch

from mmsparse.compat import pointops


def packed(device):
    xyz, new_xyz, feat = (torch.rand(size).double() for size in ((30, 3), (9, 3), (30, 4)))
    offsets = [torch.tensor(ends, dtype=torch.int32, device=device) for ends in ([13, 30], [4, 9])]
    return *(tensor.to(device).requires_grad_() for tensor in (xyz, new_xyz, feat)), *offsets


NAMES = sorted(
    {*pointops.__all__} - {*vars(pointops.pointcept), "grouping2"} | {"furthestsampling"}
)


@pytest.mark.parametrize("name", [name for name in NAMES if name[0].islower()])
def test_functions_have_their_classes(name):
    classes = {
        title.replace("_", "").lower(): getattr(pointops, title)
        for title in pointops.__all__
        if title[0].isupper()
    }
    if name in ("queryandgroup", "interpolation_v2"):  # plain functions in pointops2 too
        assert name.replace("_", "") not in classes
        return
    found = classes["interpolation" if name == "interpolation2" else name.replace("_", "")]
    assert issubclass(found, torch.autograd.Function) and found.apply is getattr(pointops, name)


def test_queryandgroup_joins_offsets_and_features(device):
    xyz, new_xyz, feat, *offsets = packed(device)
    out, idx = pointops.queryandgroup(5, xyz, new_xyz, feat, None, *offsets, return_indx=True)
    assert torch.equal(out, torch.cat((xyz[idx] - new_xyz[:, None], feat[idx]), 2))
    alone = pointops.queryandgroup(5, xyz, new_xyz, feat, idx, None, None, use_xyz=False)
    assert torch.equal(alone, feat[idx])
    with pytest.raises(ValueError, match=r"feat must have shape \(30, c\)"):
        pointops.queryandgroup(5, xyz, new_xyz, feat[1:], idx, *offsets)


def test_gradcheck():
    xyz, new_xyz, feat, *offsets = packed("cpu")
    for function, inputs in (
        (lambda *given: pointops.queryandgroup(3, *given, None, *offsets), (xyz, new_xyz, feat)),
        (lambda *given: pointops.interpolation_v2(*given, *offsets), (xyz, new_xyz, feat)),
        (lambda given: pointops.interpolation(xyz, new_xyz, given, *offsets), (feat,)),
    ):
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


def test_interpolation_returns_the_features_at_their_own_points(device):
    xyz, new_xyz, feat, offset, new_offset = given = packed(device)
    own = pointops.interpolation(xyz, xyz, feat, offset, offset)
    torch.testing.assert_close(own, feat, rtol=0, atol=1e-5)
    smooth = pointops.interpolation_v2(*given)
    torch.testing.assert_close(smooth, pointops.interpolation(*given), rtol=0, atol=1e-5)
    with torch.autocast(device, torch.bfloat16):
        narrow = pointops.interpolation(xyz, new_xyz, feat.bfloat16(), offset, new_offset)
    torch.testing.assert_close(narrow, smooth.bfloat16(), rtol=0, atol=0.01)


def test_patches_start_at_the_furthest_points_of_each_cloud(device):
    xyz, _, _, offset, _ = packed(device)
    patches, new_offset = pointops.Divide2Patch(4, xyz, offset, return_offset=True)
    assert new_offset.tolist() == [3, 7] and patches.shape == (7, 4)
    assert torch.equal(patches[:, 0], pointops.furthestsampling(xyz, offset, new_offset))
    assert patches[:3].max() < 13 <= patches[3:].min()
    assert pointops.Divide2Patch(4, xyz, offset, anchor_scale=6).shape == (4, 4)
