"""The quicker ways that the neck and CenterPoint's head take in inference on a GPU."""

import pytest
import torch

from mmsparse.models import BEVNeck, CenterHead
from mmsparse.models.conv_stack import single_layers
from mmsparse.models.dense_heads import branches
from mmsparse.models.necks import bev_neck


def lively(module, device):
    for part in module.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.running_mean.normal_(std=0.1), part.running_var.uniform_(0.5, 2)
            torch.nn.init.normal_(part.bias)
    return module.to(device).eval()


def assert_near(got, want, share):
    torch.testing.assert_close(got.double(), want, rtol=0, atol=share * float(want.abs().max()))


@pytest.mark.parametrize(("height", "channels"), [(12, 8), (10, 8), (12, 6)])
def test_the_neck_as_products(device, height, channels):
    neck = lively(BEVNeck([5, 16, 8], [2, 2, 2], [16, channels, 24]), device)
    sizes = [(5, height, 8), (16, height // 2, 4), (8, 3, 2)]
    maps = [torch.randn(2, *size, device=device) for size in sizes]
    want = neck.double()([x.double() for x in maps]).detach()  # with gradients, layer by layer
    with torch.no_grad():
        if (height, channels) == (12, 8):
            layers = single_layers(neck.deblocks, torch.float64)
            assert_near(bev_neck._joined_by_products(maps, layers), want, 1e-12)
        with torch.autocast(maps[0].device.type, torch.float16, maps[0].is_cuda):
            assert_near(neck.float()(maps), want, 4e-3)


def test_the_branches_as_two_convolutions(device):
    tasks = [["a"], ["b", "c"]]
    head = CenterHead(16, ["a", "b", "c"], [0, 0, 0, 8, 8, 1], [9, 7], tasks, 16, velocity=True)
    head, x = lively(head, device), torch.randn(2, 16, 9, 7, device=device)
    want, calls = head.double()(x.double()).detach(), []
    with torch.no_grad():
        parts = list(head.task_heads[1].values())
        hidden = single_layers([part[0] for part in parts], torch.float64)
        got = branches._as_one(hidden, [part[1] for part in parts], x.double())
        assert_near(got, branches.run_branches(parts, x.double()), 1e-12)
        with torch.autocast(x.device.type, torch.float16, x.is_cuda):
            assert_near(head.float()(x), want, 5e-3)
            parts[0][0].register_forward_hook(lambda *_: calls.append(1))
            head(x)
    assert calls == [1]
