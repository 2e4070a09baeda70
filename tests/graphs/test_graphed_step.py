import copy
from typing import Any, NamedTuple

import pytest
import torch
from sparse_cases import random_tensor
from torch.utils._pytree import tree_map
from toy_checkpoints import WITH_SHAPES
from toy_configs import MINKUNET, centerpoint, detector, pointpillars, segmentor

from mmsparse import nn
from mmsparse.engine import Trainer, load_config
from mmsparse.graphs import GraphedStep, graph_obstacle
from mmsparse.graphs.padded_inputs import PaddedInputs
from mmsparse.graphs.parts import Parts
from mmsparse.registry import DATASETS, MODELS
from mmsparse.sparse import SparseTensor
from mmsparse.structures.batch import Batch


def with_point_branch(**overrides):
    losses = [dict(type="CrossEntropyLoss", favour_rare=0.5), dict(type="LovaszLoss")]
    head = dict(type="LinearHead", losses=losses)
    return segmentor(**WITH_SHAPES, model__decode_head=head, **overrides)


configs = pytest.mark.parametrize(
    "config", [detector, pointpillars, centerpoint, segmentor, with_point_branch]
)


def widened(value):
    if isinstance(value, SparseTensor):
        return value.replace_features(value.features.double())
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


def model_and_inputs(config, device, *batches):
    """A model, and the parts of its inputs for each list of samples.

    They are float64, since in float32 another order of summing flips some ReLUs.
    """
    model, dataset = MODELS.build(config.model).to(device), DATASETS.build(config.train_dataset)
    inputs = [model.prepare(Batch.pack([dataset[i] for i in batch])) for batch in batches]
    return model.double(), *(Parts(tree_map(widened, one), model.padding, True) for one in inputs)


def step(model, inputs):
    terms = model.loss(inputs)
    gradients = torch.autograd.grad(sum(terms.values()), list(model.parameters()))
    return {name: term.detach() for name, term in terms.items()}, gradients


@configs
def test_padding_changes_no_loss_gradient_or_statistic(device, config, new_memory_holds_nan):
    exact, earlier, parts, larger = model_and_inputs(config(), device, [0, 1], [2, 3], range(4))
    padded = copy.deepcopy(exact)
    assert graph_obstacle(exact) is None
    buffers = PaddedInputs(earlier, 1.25, PaddedInputs(parts, 1.25).capacities)
    inputs = buffers.mirror(earlier)
    assert buffers.fits(parts) and not buffers.fits(larger)
    buffers.load(parts)
    assert len(inputs.voxels.coords) > len(parts.inputs.voxels.coords)
    want, got = step(exact, parts.inputs), step(padded, inputs)
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(padded.state_dict(), exact.state_dict())


def test_the_stock_minkunet_can_be_graphed():
    assert graph_obstacle(MODELS.build(load_config(MINKUNET).model)) is None


def test_nothing_in_the_inputs_is_lost_in_silence():
    class Inputs(NamedTuple):
        fields: Any
        scale: float
        sizes: list

    def parts(rows, scale=0.5):
        fields = {"weights": torch.ones(rows), "levels": [torch.ones(2), None]}
        return Parts(Inputs(fields, scale, [rows]), {"weights": -1}, with_maps=True)

    buffers = PaddedInputs(parts(3), 1)
    fields, scale, sizes = buffers.mirror(parts(3))
    assert fields["weights"].tolist() == [1] * 3 + [-1] * 253
    assert fields["levels"][0].tolist() == [1, 1] and fields["levels"][1] is None and scale == 0.5
    assert buffers.fits(parts(256))
    assert not buffers.fits(parts(257)) and not buffers.fits(parts(3, 0.25))
    with pytest.raises(RuntimeError, match=r"'sizes' \(list\) cannot be read"):
        sum(sizes)


def test_sites_that_were_not_prepared_are_named():
    parts = Parts(random_tensor(4, "cpu"), {}, with_maps=True)
    with pytest.raises(RuntimeError, match=r"prepare\(\) did not build"):
        nn.SparseConv3d(4, 4, 2, 2)(PaddedInputs(parts, 1).mirror(parts))


class Net(torch.nn.Module):
    ignores_spare_rows = True

    def __init__(self):
        super().__init__()
        self.scale = 1.0
        self.body = nn.SparseSequential(
            nn.SparseConvModule(4, 8, 3),
            torch.nn.Linear(8, 8),
            nn.SparseConvModule(8, 8, 2, 2, conv_type="SparseConv3d"),
            nn.SparseGlobalAvgPool(),
        )

    def work(self, x):
        loss = self.body(x).square().sum() * self.scale
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        return loss.detach(), torch.autograd.grad(loss, weights)


def scan(net, rows, device):
    x = random_tensor(4, device, (20, 20, 20), rows)
    nn.prefetch_maps(net, x.sites)
    return x.replace_features(x.features.detach())


@pytest.mark.parametrize(
    ("change", "replays"),
    [
        (lambda net: None, 6),
        (lambda net: net.body[1].register_forward_hook(lambda *seen: seen[2] * 2), 2),
        (lambda net: net.body[1].weight.register_hook(lambda gradient: gradient * 2), 2),
        (lambda net: net.body[0].eval(), 4),
        (lambda net: net.body[0].requires_grad_(False), 4),
        (lambda net: setattr(net, "scale", 3.0), 4),
        (lambda net: setattr(net.body[1].weight, "data", net.body[1].weight.data * 2), 4),
    ],
)
def test_steps_follow_growing_inputs_and_a_changed_model(gpu, change, replays):
    eager = Net().to(gpu)
    net = copy.deepcopy(eager)
    graphed = GraphedStep({}, net)
    for number, rows in enumerate((900, 800, 700, 3000, 500, 2000, 100, 2500)):
        if number == 4:
            change(net), change(eager)
        x = scan(net, rows, gpu)
        torch.testing.assert_close(graphed(net.work, x), eager.work(x), rtol=2e-3, atol=2e-3)
    torch.testing.assert_close(net.state_dict(), eager.state_dict(), rtol=2e-3, atol=2e-3)
    assert graphed.replays == replays


def test_a_model_that_is_hooked_or_keeps_changing_runs_eagerly_and_is_named_once(caplog):
    net = Net()
    graphed, x = GraphedStep({}, net), scan(net, 100, "cpu")
    for number in range(5):
        net.scale = number + 0.5
        graphed(net.work, x)
    net.body.register_forward_hook(lambda *_: None)
    for _ in range(4):
        graphed(net.work, x)
    first, second = caplog.messages
    assert "the model (Net) changes its scale at every step" in first
    assert "body (SparseSequential) has a hook" in second


@configs
@pytest.mark.parametrize("amp", [False, "float16"])
def test_replayed_steps_equal_eager_ones(gpu, config, amp):
    def logs(cuda_graph):
        settings = dict(amp=amp, cuda_graph=cuda_graph, optimizer__lr=0, batch_size=1)
        trainer = Trainer(config(device=gpu, workers=0, **settings))
        for _ in range(10):
            trainer.step()
            yield trainer.read_log()
        assert trainer.graphed.replays == 8 if cuda_graph else trainer.graphed is None
        trainer.close()

    for got, want in zip(list(logs(True)), list(logs(False)), strict=True):
        assert got == pytest.approx(want, rel=0.02)


def test_the_trainer_misses_no_hook_that_is_added_late(gpu):
    trainer, calls = Trainer(segmentor(device=gpu, workers=0)), []
    for number in range(6):
        if number == 4:
            trainer.model.backbone.register_forward_hook(lambda *_: calls.append(1))
        trainer.step()
    trainer.close()
    assert len(calls) == 2
