import copy
from collections import Counter

import numpy as np
import pytest
import torch
from comparisons import assert_near
from project_files import ROOT
from torch.utils._pytree import tree_map
from toy_configs import segmentor

from mmsparse import ops
from mmsparse.engine import Trainer, load_config
from mmsparse.graphs import GraphedCall, GraphedStep
from mmsparse.graphs.padded_call import PaddedCall
from mmsparse.graphs.padded_inputs import PaddedInputs
from mmsparse.graphs.parts import Parts
from mmsparse.models import Batch
from mmsparse.models.backbones.curve_orders import curve_orders
from mmsparse.ops.points.curves import ORDERS
from mmsparse.registry import DATASETS, MODELS
from mmsparse.sparse import CoordSet, SparseTensor

SHIPPED = ROOT / "configs/point_transformer_v3/point_transformer_v3_semantickitti.py"
SMALL = dict(
    type="PointTransformerV3",
    encoder_channels=[16, 16, 32],
    encoder_blocks=[1, 2, 1],
    decoder_channels=[16, 16],
    decoder_blocks=[1, 2],
    patch_size=32,
    drop_path=0.0,
)
variants = pytest.mark.parametrize("variant", ["mmsparse", "pointcept"])


def build(device="cpu", **settings):
    """A model, and a function from the numbers of some scenes to its inputs."""
    config = segmentor(voxel_size=[0.5] * 3, model__backbone=SMALL | settings)
    model, scenes = MODELS.build(config.model).to(device), DATASETS.build(config.train_dataset)
    return model, lambda *numbers: model.prepare(Batch.pack([scenes[n] for n in numbers]))


def sites_of(sizes, extent):
    cells = [torch.randperm(extent**3)[:size] for size in sizes]
    cells = torch.stack(torch.unravel_index(torch.cat(cells), [extent] * 3), 1)
    samples = torch.repeat_interleave(torch.tensor(sizes))
    return CoordSet(torch.cat([samples[:, None], cells], 1).int(), [extent] * 3, len(sizes))


def along(sites, name, depth=16):
    by_code = ops.serialize(sites.coords[:, 1:], name, depth).argsort()
    return by_code[sites.coords[by_code, 0].argsort(stable=True)].tolist()


@pytest.mark.parametrize("empty_clouds", [1, 9000])  # too many for one 64-bit key
def test_one_sort_orders_every_level_along_its_curves(empty_clouds):
    levels = [sites_of([size, *[0] * empty_clouds, 7], 12) for size in (90, 30)]
    curves = [["hilbert", "z"], ["z-trans", "hilbert-trans", "z"]]
    for sites, names, found in zip(levels, curves, curve_orders(levels, curves), strict=True):
        assert found.rows.tolist() == [along(sites, name) for name in names]
        assert found.starts.tolist() == [0, *[len(sites) - 7] * (empty_clouds + 1), len(sites)]


@pytest.mark.parametrize(("extent", "depth"), [(3, 2), (4, 3), (7, 3), (8, 4), (20, 5)])
def test_a_fitted_curve_fills_the_cube_of_its_own_cloud(extent, depth):
    alone, other = sites_of([extent**3], extent), sites_of([0, 50], 100)
    both = CoordSet(torch.cat([alone.coords, other.coords]), [100] * 3, 2)
    (found,) = curve_orders([both], [["hilbert"]], fit_clouds=True)
    assert found.rows[0, : len(alone)].tolist() == along(alone, "hilbert", depth)


def test_each_level_draws_distinct_curves_evenly():
    sites = sites_of([40], 8)
    names = {tuple(along(sites, name)): name for name in ORDERS}
    draws = Counter()
    for _ in range(100):
        levels = curve_orders([sites] * 2, [["z", "z"]] * 2, ORDERS)
        first, second = (tuple(names[tuple(r)] for r in one.rows.tolist()) for one in levels)
        draws.update([first, second, first == second])
    assert len(draws) == 12 + 2 and draws[True] < 20


def test_orders_are_shuffled_only_in_training():
    model, inputs_of = build(shuffle_orders=True)
    inputs = inputs_of(0)
    assert len({model.loss(inputs)["class"].item() for _ in range(4)}) > 1
    plain, _ = build()
    plain.load_state_dict(model.state_dict())
    assert torch.equal(model.eval()(inputs.voxels), plain.eval()(inputs.voxels))


def test_the_folded_convolution_equals_its_two_layers_and_follows_their_weights():
    model, inputs_of = build()
    hooked, inputs = copy.deepcopy(model), inputs_of(0)
    calls = []
    for module in hooked.modules():
        if hasattr(module, "position"):
            module.conv.register_forward_hook(lambda *_: calls.append(1))
    for one in (model, hooked):
        one.loss(inputs)["class"].backward()
    assert len(calls) == 7
    for got, want in zip(model.parameters(), hooked.parameters(), strict=True):
        torch.testing.assert_close(got.grad, want.grad, rtol=1e-3, atol=1e-6)
    model.eval(), hooked.eval()
    with torch.no_grad():
        for _ in range(2):
            assert_near(model(inputs.voxels), hooked(inputs.voxels), 1e-4)
            for one in (model, hooked):
                one.backbone.encoder[0][0].position[0].weight.neg_()


def features(backbone):
    return lambda voxels: backbone(voxels, backbone.prepare(voxels))


@variants
@torch.no_grad()
def test_spare_rows_change_no_prediction(device, variant, new_memory_holds_nan):
    model, inputs_of = build(device, variant=variant)
    work, voxels = features(model.eval().backbone), inputs_of(0, 1).voxels
    parts = Parts(voxels, {}, with_maps=False)
    call = PaddedCall(work, parts, 1.25)
    call.run(work)
    assert_near(call.results(parts, call.read_rows(parts)).features, work(voxels).features, 1e-3)


@variants
@torch.no_grad()
def test_inference_is_replayed_as_clouds_shrink_and_grow(gpu, variant, caplog):
    model, _ = build(gpu, variant=variant)
    work, graphed = features(model.eval().backbone), GraphedCall(model.backbone)
    for sizes, extent in ([900, 500], 16), ([0, 20], 16), ([900, 500], 40), ([3000, 1], 20):
        coords = sites_of(sizes, extent).coords.to(gpu)
        voxels = SparseTensor(torch.randn(len(coords), 4, device=gpu), coords, [40] * 3, 2)
        with torch.autocast(gpu, torch.float16):
            assert_near(graphed(work, voxels).features, work(voxels).features, 1e-2)
    assert not caplog.messages


def step(model, inputs):
    loss = model.loss(inputs)["class"]
    return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))


@variants
def test_spare_rows_reach_no_gradient_or_statistic(device, variant, new_memory_holds_nan):
    def widened(value):
        is_sparse = isinstance(value, SparseTensor)
        return value.replace_features(value.features.double()) if is_sparse else value

    exact, inputs_of = build(device, variant=variant)
    earlier, parts = (
        Parts(tree_map(widened, inputs_of(*numbers)), exact.padding, True)
        for numbers in ([2, 3], [0, 1])
    )
    padded = copy.deepcopy(exact.double())
    buffers = PaddedInputs(earlier, 1.25, PaddedInputs(parts, 1.25).capacities)
    inputs = buffers.mirror(earlier)
    assert buffers.fits(parts)
    buffers.load(parts)
    inputs.voxels.features[len(parts.inputs.voxels.coords) :] = np.nan
    torch.testing.assert_close(step(padded, inputs), step(exact, parts.inputs))
    torch.testing.assert_close(padded.state_dict(), exact.state_dict())


@pytest.mark.parametrize("settings", [{"drop_path": 0.3}, {"shuffle_orders": True}])
def test_each_replay_draws_anew_and_as_an_eager_step_would(gpu, settings):
    model, inputs_of = build(gpu, **settings)
    inputs, graphed = inputs_of(0, 1), GraphedStep(model.padding, model)

    def losses(run):
        torch.manual_seed(1)
        return [run(lambda given: step(model, given), inputs)[0].item() for _ in range(8)]

    replayed = losses(graphed)
    assert graphed.replays == 6 and len(set(replayed[2:])) > 3
    assert replayed == pytest.approx(losses(lambda work, given: work(given)), rel=2e-6)


def test_a_resumed_run_draws_what_an_unbroken_one_does(device):
    backbone = SMALL | {"drop_path": 0.3, "shuffle_orders": True}
    config = segmentor(
        voxel_size=[0.8] * 3, model__backbone=backbone, device=device, workers=0, amp=False
    )

    def losses(trainer, steps):
        for _ in range(steps):
            trainer.step()
            yield trainer.read_log()["loss"]

    unbroken = Trainer(config)
    list(losses(unbroken, 4))
    state = copy.deepcopy(unbroken.state_dict())
    want = list(losses(unbroken, 4))
    assert device == "cpu" or unbroken.graphed.replays == 6
    resumed = Trainer(config, state=state)
    assert list(losses(resumed, 4)) == pytest.approx(want, rel=0 if device == "cpu" else 1e-4)
    unbroken.close(), resumed.close()


def test_the_shipped_recipe_has_the_rates_of_pointcept():
    scenes = segmentor().source["train_dataset"] | {"length": 6 * 8}
    scenes["pipeline"] = load_config(SHIPPED).train_dataset["pipeline"]
    overrides = {"train_dataset": scenes, "classes": ["Ground", "Car"], "model.backbone": SMALL}
    trainer = Trainer(load_config(SHIPPED, overrides | {"batch_size": 6, "device": "cpu"}))
    names = {weight: name for name, weight in trainer.model.named_parameters()}
    rest, blocks = groups = trainer.optim_wrapper.optimizer.param_groups
    assert {names[one].split(".")[1] for one in blocks["params"]} == {"encoder", "decoder"}
    assert not any("coder." in names[one] for one in rest["params"])

    twin = torch.optim.AdamW([{"params": [torch.zeros(1)]} for _ in groups])
    cycle = torch.optim.lr_scheduler.OneCycleLR(
        twin, [0.002, 0.0002], 200, pct_start=0.04, div_factor=10, final_div_factor=100
    )
    # Theirs peaks one step sooner, which shows only while it rises.
    for step_number in range(trainer.max_iters - 1):
        for ours, theirs in zip(groups, twin.param_groups, strict=True):
            if step_number == 0 or step_number >= 8:
                assert ours["lr"] == pytest.approx(theirs["lr"], abs=0.01 * theirs["max_lr"])
                assert ours["betas"] == pytest.approx(theirs["betas"], abs=0.001)
        twin.step(), cycle.step()
        trainer.optim_wrapper.optimizer.step(), trainer.param_schedulers[0].step()
