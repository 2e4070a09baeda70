import pytest
import torch
from torch import nn

from mmsparse.models import BEVBackbone, BEVNeck


def make_network():
    backbone = BEVBackbone(8, channels=[16, 8, 8], layers=[2, 1, 1], strides=[1, 2, 2])
    network = nn.Sequential(backbone, BEVNeck([16, 8, 8], [1, 2, 2], channels=[8, 16, 8]))
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
    return network.eval()


def bev(device="cpu"):
    return torch.randn(2, 13, 10, 8, device=device).permute(0, 3, 1, 2)


def test_any_map_size_comes_back_whole_and_channels_last():
    out = make_network().train()(bev()[:, :, :12, :8].contiguous(memory_format=torch.channels_last))
    assert out.is_contiguous(memory_format=torch.channels_last)
    assert make_network()(bev()).shape == (2, 32, 13, 10)


def test_folded_norms_equal_the_layers_and_follow_new_weights(device):
    network, x = make_network().to(device), bev(device)
    for _ in range(2):
        want = network(x)
        with torch.no_grad():
            torch.testing.assert_close(network(x), want, rtol=1e-4, atol=1e-4)
        network.load_state_dict(make_network().state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_folded_norms_under_autocast(gpu, dtype):
    network, x = make_network().to(gpu), bev(gpu)
    want = network(x)
    with torch.no_grad(), torch.autocast("cuda", dtype):
        got = network(x)
    assert got.dtype == dtype and (got - want).norm() < 0.02 * want.norm()


def test_hooks_still_fire_in_inference():
    network, seen = make_network(), []
    network[0].blocks[0][1].register_forward_hook(lambda *arguments: seen.append(1))
    with torch.no_grad():
        network(bev())
    assert seen == [1]
