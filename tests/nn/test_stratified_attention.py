import copy

import pytest
import torch
from torch.testing import assert_close

from mmsparse.nn import StratifiedAttention
from mmsparse.ops import stratified_pairs
from mmsparse.ops.reference import attention as reference
from mmsparse.registry import MODELS

SIZES = 0.5, 0.125


def cloud(device="cpu"):
    given = torch.rand(90, 3) * 1.5, torch.tensor([40, 90]), torch.arange(0, 90, 4)
    return [x.to(device) for x in given]


def test_the_layer_follows_its_formula(device):
    layer, given, features = StratifiedAttention(24, 3, *SIZES), cloud(), torch.randn(90, 24)
    tables = [torch.nn.init.normal_(x) for x in (layer.table_q, layer.table_k, layer.table_v)]
    assert tables[0].shape == (16, 3, 8, 3)
    moved = copy.deepcopy(layer).to(device)
    got = moved(features.to(device), stratified_pairs(*(x.to(device) for x in given), *SIZES, True))
    q, k, v = (x.reshape(90, 3, 8) for x in layer.qkv(features).chunk(3, 1))
    ends = reference.stratified_pairs(*given, *SIZES, True)
    want = layer.proj(reference.pair_attention(q, k, v, *ends, *tables).flatten(1))
    assert_close(got.cpu(), want, atol=1e-4, rtol=1e-4)
    got.square().sum().backward()
    want.square().sum().backward()
    for ours, theirs in zip(moved.parameters(), layer.parameters(), strict=True):
        assert_close(ours.grad.cpu(), theirs.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(device, dtype):
    layer = StratifiedAttention(32, 2, *SIZES).to(device)
    features, pairs = torch.randn(90, 32, device=device), stratified_pairs(*cloud(device), *SIZES)
    with torch.autocast(device, dtype):
        out = layer(features, pairs)
    out.sum().backward()
    assert out.dtype is dtype and layer.table_k.grad.ne(0).any()
    assert_close(out.float(), layer(features, pairs), atol=0.03, rtol=0)


def test_every_parameter_gets_a_gradient_without_points(device):
    layer, none = StratifiedAttention(8, 2, *SIZES).to(device), torch.zeros(0, 8, device=device)
    pairs = stratified_pairs(none[:, :3], none.new_zeros(1).int(), none[:, 0].int(), *SIZES)
    layer(none, pairs).sum().backward()
    assert all(parameter.grad.eq(0).all() for parameter in layer.parameters())


def test_it_builds_from_a_config_and_checks_its_pairs():
    config = {"channels": 8, "num_heads": 2, "window_size": 0.5, "quant_size": 0.25}
    layer = MODELS.build({"type": "StratifiedAttention", "rel_key": False, **config})
    assert [name for name in layer.state_dict() if "table" in name] == ["table_q", "table_v"]
    with pytest.raises(ValueError, match=r"the pairs have .* \(0.5, 0.125\), the layer"):
        layer(torch.randn(90, 8), stratified_pairs(*cloud(), *SIZES))
    with pytest.raises(ValueError, match=r"features must have shape \(90, 8\)"):
        layer(torch.randn(89, 8), stratified_pairs(*cloud(), 0.5, 0.25))
    with pytest.raises(ValueError, match=r"num_heads \(3\) must divide channels \(8\)"):
        StratifiedAttention(8, 3, *SIZES)


def test_one_compiled_graph_serves_any_cloud(device, compiler):
    layer = StratifiedAttention(8, 2, *SIZES, rel_key=False).to(device)

    def block(features, *given):
        pairs = stratified_pairs(*given, *SIZES)
        return layer(layer(features, pairs), pairs)

    learnt = list(layer.parameters())
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for count, stance in ((90, "default"), (61, "fail_on_recompile")):
        given = torch.randn(count, 8), torch.rand(count, 3), torch.tensor([count]), torch.arange(9)
        given = [x.to(device) for x in given]
        with torch.compiler.set_stance(stance):
            outs = compiled(*given), block(*given)
        assert_close(*outs)
        assert_close(*(torch.autograd.grad(out.square().sum(), learnt) for out in outs))
