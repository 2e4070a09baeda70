"""The parts of `GridRoIHead`, each beside a plain way to compute it."""

import copy
import math

import pytest
import torch
from sparse_cases import random_coords

from mmsparse import ops
from mmsparse.models import ProposalSampler, Scale
from mmsparse.models.roi_heads import set_abstraction
from mmsparse.models.roi_heads.neighbours import Neighbours, VoxelPlaces
from mmsparse.models.roi_heads.voxel_pooling import ScalePooling
from mmsparse.models.task_modules import roi_coding
from mmsparse.sparse import CoordSet, SparseTensor


def test_voxels_are_found_as_the_voxel_query_finds_them(device):
    shape, step, low = (6, 12, 14), torch.tensor([0.1, 0.1, 0.2]), torch.tensor([-1.0, 2, 0])
    coords = random_coords(shape, 3, 900, "cpu")
    coords = coords[coords[:, 0] != 1]  # in any order, and with an empty sample
    centres = torch.rand(3, 50, 3) * 2.4 - 0.5 + low
    find = VoxelPlaces(Scale(1, 2, 2), [*low.tolist(), 9, 9, 9], (step / 2).tolist()).to(device)
    found = find(CoordSet(coords.to(device), shape, 3)).near(centres.to(device), 0.4, 16)

    xyz, centres = (coords[:, 1:].flip(1) + 0.5) * step + low, centres.view(-1, 3)
    table = torch.full((3, *shape), -1, dtype=torch.int32)
    table[coords.unbind(1)] = torch.arange(len(coords), dtype=torch.int32)
    cells = ((centres - low) / step).floor().int().flip(1)
    cells = torch.cat([torch.arange(150)[:, None].int() // 50, cells], 1)
    want = ops.voxel_query((4, 4, 4), 0.4, 16, xyz, centres, cells, table)
    empty = want[:, :1] < 0
    assert 50 < empty.sum() < 140 and (want[:, 15] != want[:, 0]).any()
    assert torch.equal(found.rows.cpu(), want.masked_fill(empty, -1))
    offsets = (xyz[want] - centres[:, None]).masked_fill(empty[..., None], 0)
    torch.testing.assert_close(found.offsets.cpu(), offsets)


def some_neighbours(device):
    rows, offsets = torch.randint(20, (31, 4)), torch.randn(31, 4, 3).double() + 1
    rows[::5], offsets[::5] = -1, 0
    return Neighbours(rows.int().to(device), offsets.to(device))


def assert_same_pass(layer, ours, plain, features):
    """Two ways to run `layer` give the same results, gradients and running statistics."""
    outcomes = []
    for way in (ours, plain):
        twin = copy.deepcopy(layer)
        out = way(twin)
        inputs = [*twin.parameters(), *([features] if features.numel() else [])]
        gradients = torch.autograd.grad(out.sin().sum(), inputs)
        outcomes.append((out, gradients, twin.state_dict()))
    torch.testing.assert_close(*outcomes)


def shaken(layer, device, training):
    for name, tensor in layer.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if "running_var" in name else -1, 1)
    return layer.double().to(device).train(training)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("in_channels", "piece"), [(5, 2**24), (5, 200), (0, 200)])
def test_ball_pooling_equals_layers_on_the_grouped_features(
    device, monkeypatch, training, in_channels, piece
):
    monkeypatch.setattr(set_abstraction, "PIECE_VALUES", piece)
    layer = shaken(set_abstraction.BallPooling(in_channels, 6), device, training)
    features = torch.randn(20, in_channels, device=device).double().requires_grad_()
    found = some_neighbours(device)

    def plain(ball):
        x = ball.position(found.offsets)
        if in_channels:
            x = x + ball.feature(ops.gather_rows(features, found.rows))
        x = ball.second_norm(ball.second(ball.norm(x.flatten(0, 1)).relu())).relu()
        return x.view(31, 4, 6).amax(1)

    assert_same_pass(layer, lambda ball: ball(features, found), plain, features)


@pytest.mark.parametrize("training", [True, False])
def test_scale_pooling_equals_layers_on_the_grouped_features(device, training):
    layer, found = shaken(ScalePooling(5, 6), device, training), some_neighbours(device)
    features = torch.randn(20, 5, device=device).double().requires_grad_()
    voxels = SparseTensor(features, random_coords((9, 9, 9), 1, 20, device), (9, 9, 9), 1)

    def plain(level):
        position = level.position_norm(level.position(found.offsets).flatten(0, 1)).view(31, 4, 6)
        grouped = ops.gather_rows(level.before(features), found.rows)
        return level.after((grouped + position).relu().amax(1))

    assert_same_pass(layer, lambda level: level(voxels, found), plain, features)


def test_training_keeps_no_grouped_features_of_a_large_ball(monkeypatch):
    monkeypatch.setattr(set_abstraction, "PIECE_VALUES", 2**15)
    found, kept = Neighbours(torch.randint(20, (500, 16)), torch.randn(500, 16, 3)), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        set_abstraction.BallPooling(8, 32)(torch.randn(20, 8), found)
    assert sum(kept.values()) < 500 * 16 * 32 * 4 / 2


@pytest.mark.parametrize(
    ("have", "take"),  # positive, hard, easy and spare
    [
        ((30, 30, 30, 9), (10, 8, 2, 0)),
        ((3, 30, 30, 0), (3, 13, 4, 0)),
        ((12, 2, 1, 9), (10, 2, 8, 0)),
        ((0, 0, 7, 9), (0, 0, 20, 0)),
        ((1, 4, 0, 9), (1, 19, 0, 0)),
        ((6, 0, 0, 9), (20, 0, 0, 0)),
        ((0, 0, 0, 9), (0, 0, 0, 20)),
    ],
)
def test_the_sampler_fills_its_shares(device, have, take):
    kinds = torch.arange(4).repeat_interleave(torch.tensor(have))[torch.randperm(sum(have))]
    kinds = kinds.expand(200, -1).to(device)
    overlaps = torch.tensor([0.55, 0.1, 0.09, 0.9], device=device)[kinds]
    rows = ProposalSampler(count=20).sample(overlaps, kinds < 3)
    taken = torch.nn.functional.one_hot(kinds.gather(1, rows), 4).sum(1)
    assert taken.unique(dim=0).tolist() == [list(take)]
    if not take[3]:
        assert len(rows[0].unique()) == sum(map(min, have, take))
        assert len(rows.unique()) == sum(have[:3])  # each gets its turn


def test_deltas_lead_to_the_box_or_its_half_turn():
    boxes, rois = torch.rand(2, 99, 7).double() * 9 + 0.1
    deltas = roi_coding.encode(boxes, rois)
    error = roi_coding.decode(deltas, rois) - boxes
    assert deltas[:, 6].abs().max() <= math.pi / 2
    assert error[:, :6].abs().max() < 1e-9 and error[:, 6].sin().abs().max() < 1e-9

    roi = torch.tensor([10, 20, 1, 4, 3, 2, math.pi / 2])
    box = torch.tensor([10, 21, 1, 8, 3, 4, -math.pi / 2 + 0.1])
    want = torch.tensor([0.2, 0, 0.5, math.log(2), 0, math.log(2), 0.1])
    torch.testing.assert_close(roi_coding.encode(box, roi), want)
    front_left_top = roi_coding.points_of(roi, torch.full((1, 3), 0.5))
    torch.testing.assert_close(front_left_top, torch.tensor([[8.5, 22, 3]]))
