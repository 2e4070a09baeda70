import copy

import pytest
import torch
from comparisons import TOLERANCE, assert_near
from torch import nn

from mmsparse.graphs import graph_obstacle
from mmsparse.models.backbones.point_parts import TransformerBlock

WIDTH = 16


class Wave(nn.Module):
    """Stands in for attention."""

    ignores_spare_rows = True

    def forward(self, x, neighborhoods):
        return x.sin()


def build(device, drop_rate=0.0):
    parts = nn.ModuleList([TransformerBlock(Wave(), WIDTH, 2, drop_rate), nn.LayerNorm(WIDTH)])
    for parameter in parts.parameters():
        nn.init.normal_(parameter, std=0.5)
    return parts.to(device)


def fused(parts, x, branch, count=None):
    return parts[0](x, None, count, (branch, parts[1]))


def plain(parts, x, branch):
    block, position_norm = parts
    x = x + position_norm(branch)
    x = x + block.attention(block.norm(x), None)
    return x + block.mlp(x)


def outcome(function, parts, x, branch, cotangent, *count):
    rows = [one.detach().requires_grad_() for one in (x, branch)]
    out = function(parts, *rows, *count)
    return out, *torch.autograd.grad(out, [*rows, *parts.parameters()], cotangent.to(out))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_equals_its_modules_whatever_the_spare_rows_hold(device, dtype):
    parts, rows = build(device), torch.randn(3, 200, WIDTH, device=device)
    want = outcome(plain, copy.deepcopy(parts).double(), *rows[:, :150].double())
    rows[:, 150:] = torch.nan
    mixed = torch.autocast(device, dtype, enabled=dtype != torch.float32)
    got = outcome(mixed(fused), parts, *rows, rows.new_tensor([150], dtype=torch.int32))
    assert got[0].dtype == dtype and not torch.stack(got[:3])[:, 150:].any()
    for one, exact in zip(got, want, strict=True):
        assert_near(one[:150], exact, 3 * TOLERANCE[dtype])


@pytest.mark.parametrize("name", ["1", "0.norm", "0.mlp", "0.mlp.0", "0.mlp.2", "0.mlp.3"])
def test_a_part_with_a_hook_is_called(name):
    parts, rows = build("cpu"), torch.randn(3, 20, WIDTH)
    parts.get_submodule(name).register_forward_hook(lambda module, given, out: out / 2)
    torch.testing.assert_close(outcome(fused, parts, *rows), outcome(plain, parts, *rows))


@pytest.mark.parametrize(
    ("place", "part", "replayed"),
    [(2, nn.GELU("tanh"), True), (2, nn.ReLU(), True), (0, nn.BatchNorm1d(WIDTH), False)],
)
def test_a_replaced_part_is_called(place, part, replayed):
    parts, rows = build("cpu").double(), torch.randn(3, 20, WIDTH).double()
    parts[0].mlp[place] = part.double()
    torch.testing.assert_close(outcome(fused, parts, *rows), outcome(plain, parts, *rows))
    assert (graph_obstacle(parts[0]) is None) == replayed


def test_rows_skip_each_branch_by_themselves_and_only_in_training(device):
    block, x = build(device, drop_rate=0.5)[0], torch.randn(4000, WIDTH, device=device)
    assert block(x, None).eq(x).all(1).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert not block.eval()(x, None).eq(x).all(1).any()
