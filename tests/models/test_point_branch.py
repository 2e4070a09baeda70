import numpy as np
import pytest
import torch
from toy_checkpoints import POINT_BRANCH, cloud
from toy_configs import segmentor

from mmsparse.models import Batch, PointBranch, build_model
from mmsparse.registry import MODELS

LOOSE = dict(rtol=0.01, atol=0.01)


def built(**overrides):
    torch.manual_seed(0)
    return build_model(segmentor(**POINT_BRANCH, **overrides).model).eval()


@torch.no_grad()
def logits(model, points):
    return model.point_logits(Batch.pack([{"points": points}]))


def test_only_nearby_points_matter_and_not_their_order_or_place():
    model, points = built(), cloud(2000)
    want, order = logits(model, points), np.random.default_rng(0).permutation(2000)
    torch.testing.assert_close(logits(model, points[order]), want[order])
    far = np.r_[points, [[-70.1, -80.4, -33.3, 0], [90.2, 71.3, 20, 0]]].astype("f4")
    torch.testing.assert_close(logits(model, far)[:-2], want)
    moved = logits(model, points + np.float32([0.3 * model.stride, -0.6 * model.stride, 0, 0]))
    assert ((moved - want).abs().amax(1) < 1e-5).float().mean() > 0.95  # some lie on a border


def test_points_of_one_voxel_learn_different_classes():
    model, rng = built().train(), np.random.default_rng(0)
    points = np.c_[rng.uniform(0, 2, (1500, 2)), rng.uniform(-0.14, 0.14, 1500), np.zeros(1500)]
    labels = (points[:, 2] > 0.05).astype(int)
    inputs = model.prepare(Batch.pack([{"points": points, "point_labels": labels}]))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        sum(model.loss(inputs).values()).backward()
        optimizer.step()
    (found,) = model.predict(inputs)
    assert len(inputs.voxels.coords) < 70 and (found["labels"] == labels).mean() > 0.95
    np.testing.assert_array_equal(found["shares"].argmax(1), found["labels"])


def test_shapes_match_the_eigenvalues_of_each_clouds_own_neighbours():
    branch = PointBranch(4, [1, 1, 0.5], neighbours=12)
    one, other = (torch.from_numpy(cloud(count)) for count in (300, 200))
    got = branch.with_shapes(torch.cat([one, other]), torch.tensor([300, 500]))[300:, 4:].atanh()
    near = other[torch.cdist(other[:, :3], other[:, :3]).topk(12, largest=False).indices, :3] / 0.5
    centred = (near - near.mean(1, keepdim=True)).double()
    values = torch.linalg.eigvalsh(centred.mT @ centred / 12)
    thickness = (1 / values).sum(1).rsqrt()  # the least eigenvalue's root, where points lie flat
    torch.testing.assert_close(got[:, 0].double(), 6 * thickness / values.sum(1).sqrt(), **LOOSE)
    above = other[:, 2] / 0.5 - near[..., 2].mean(1)
    torch.testing.assert_close(got[:, 5].tanh(), above.tanh(), **LOOSE)


@pytest.mark.parametrize("pitch", [0, 0.5, 3])
def test_a_plane_of_any_pitch_is_thin_and_few_points_are_finite(pitch):
    branch, xy = PointBranch(3, [1, 1, 0.5], neighbours=12), torch.rand(200, 2) * 5
    shapes = branch.with_shapes(torch.cat([xy, pitch * xy[:, :1]], 1), torch.tensor([200]))[:, 3:]
    assert shapes[:, :2].max() < 0.02
    torch.testing.assert_close(shapes[:, 3].atanh(), torch.full([200], 1 / (1 + pitch**2)), **LOOSE)
    for few in (torch.zeros(0, 3), torch.ones(1, 3), torch.ones(20, 3), torch.eye(3)[:2]):
        assert branch.with_shapes(few, torch.tensor([len(few)])).isfinite().all()


def test_a_point_backbone_is_refused():
    with pytest.raises(ValueError, match="needs a sparse convolutional backbone"):
        built(model__backbone=dict(type="PointTransformer"))


def test_rare_classes_weigh_more_up_to_a_limit():
    labels = torch.tensor([0] * 400 + [1] * 16 + [2] + [-1] * 900)
    values = torch.randn(len(labels), 4, generator=torch.Generator().manual_seed(0))
    section = dict(type="CrossEntropyLoss", classes=list("abcd"), class_weights={"b": 3})
    weights = torch.tensor([1, 3 * 5, 10, 1.0])
    want = torch.nn.functional.cross_entropy(values, labels, weights, ignore_index=-1)
    torch.testing.assert_close(MODELS.build(section | {"favour_rare": 0.5})(values, labels), want)
