"""The stored cases of these steps run in tests/ops/test_point_vectors.py."""

import pytest
import torch
from torch.testing import assert_close

from mmsparse import ops
from mmsparse.compat import pointops

N, M = 4, 9
STEPS = {
    "AttentionStep1": ("attention_step1", "q k i j"),
    "AttentionStep1_v2": ("attention_step1_v2", "q k j offsets n_max"),
    "AttentionStep2": ("attention_step2", "attn v i j"),
    "AttentionStep2_v2": ("attention_step2_v2", "attn v i j"),
    "DotProdWithIdx": ("dot_prod_with_idx", "q i table_q bins"),
    "DotProdWithIdx_v2": ("dot_prod_with_idx_v2", "q i k j table_q table_k bins"),
    "DotProdWithIdx_v3": ("dot_prod_with_idx_v3", "q offsets n_max k j table_q table_k bins"),
    "AttentionStep2WithRelPosValue": (
        "attention_step2_with_rel_pos_value",
        "attn v i j table_v bins",
    ),
    "AttentionStep2WithRelPosValue_v2": (
        "attention_step2_with_rel_pos_value_v2",
        "attn v offsets n_max j table_v bins",
    ),
}


def arguments(device, pairs=M):
    i = torch.randint(N, (pairs,)).sort().values
    given = {"i": i, "j": torch.randint(N, (pairs,)), "bins": torch.randint(2, (pairs, 3))}
    given |= {"offsets": torch.searchsorted(i, torch.arange(N + 1)), "n_max": torch.tensor(1)}
    shapes = {"attn": (pairs, 2)} | dict.fromkeys("qkv", (N, 2, 3))
    shapes |= {f"table_{role}": (2, 2, 3, 3) for role in "qkv"}
    given |= {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
    return {name: x.to(device).requires_grad_(name in shapes) for name, x in given.items()}


def call(name, given):
    function, roles = STEPS[name]
    return getattr(pointops, function)(*map(given.get, roles.split()))


@pytest.mark.parametrize("name", STEPS)
def test_functions_apply_and_pass_gradcheck(device, name):
    given, function = arguments(device), getattr(pointops, name)
    inputs = [given[role] for role in STEPS[name][1].split()]
    assert issubclass(function, torch.autograd.Function)
    assert torch.equal(function.apply(*inputs), call(name, given))
    assert torch.autograd.gradcheck(function.apply, inputs, fast_mode=device == "cuda")


@pytest.mark.parametrize("name", STEPS)
def test_no_pairs(device, name):
    given = arguments(device, 0)
    out = call(name, given)
    rows = N if name == "AttentionStep2WithRelPosValue_v2" else 0
    assert out.shape == ((rows, 2, 3) if "Step2" in name else (0, 2)) and not out.any()
    leaves = [given[role] for role in STEPS[name][1].split() if given[role].requires_grad]
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), leaves))


def test_the_steps_add_up_to_the_fused_op(device):
    given = arguments(device)
    weights = (call("AttentionStep1_v2", given) + call("DotProdWithIdx_v3", given)).exp()
    totals = weights.new_zeros(N, 2).index_add(0, given["i"], weights)
    steps = call("AttentionStep2WithRelPosValue_v2", given | {"attn": weights / totals[given["i"]]})
    pairs = ops.PairList(given["i"], given["j"], N, rel_idx=given["bins"])
    tables = [given[f"table_{role}"] for role in "qkv"]
    assert_close(steps, ops.pair_attention(*map(given.get, "qkv"), pairs, *tables, scale=1))


def test_bad_arguments_are_named():
    given = arguments("cpu")
    with pytest.raises(ValueError, match=r"index0_offsets must have shape \(5,\), got \(4,\)"):
        call("AttentionStep1_v2", given | {"offsets": given["offsets"][1:]})
    with pytest.raises(ValueError, match=r"attn must have shape \(9, 2\)"):
        call("AttentionStep2", given | {"attn": given["attn"][1:]})
    with pytest.raises(ValueError, match=r"q must have shape \(N, h, d\)"):
        call("DotProdWithIdx", given | {"q": given["q"][0]})
