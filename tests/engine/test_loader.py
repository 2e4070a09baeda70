from itertools import islice

import pytest
import torch
from toy_configs import detector

from mmsparse.engine import loader
from mmsparse.registry import DATASETS


def draws(count, seed=0, position=0):
    return list(islice(loader.training_draws(7, seed, position), count))


def test_each_epoch_is_a_new_order_with_new_seeds():
    indices, seeds = zip(*draws(21), strict=True)
    epochs = {indices[start : start + 7] for start in (0, 7, 14)}
    assert len(epochs) == 3 and all(sorted(epoch) == list(range(7)) for epoch in epochs)
    assert len({*seeds, *(seed for _, seed in draws(21, seed=1))}) == 42
    assert draws(12, position=9) == draws(21)[9:]


@pytest.mark.parametrize("needed", [0, 2**62], ids=["shared memory", "pipes"])
def test_workers_give_the_same_batches(monkeypatch, needed):
    monkeypatch.setattr(loader, "MIN_SHARED_MEMORY", needed)
    scenes = DATASETS.build(detector().train_dataset)
    here, there = (
        loader.training_batches(scenes, loader.training_draws(5, 0, 0), 3, workers, pin=False)
        for workers in (0, 2)
    )
    for ours, theirs in islice(zip(here, there, strict=True), 4):
        assert ours.ids == theirs.ids and torch.equal(ours["points"], theirs["points"])


def test_a_workers_error_arrives_unchanged():
    class Broken:
        def sample(self, index, seed):
            raise ValueError("scan.bin is cut short")

    with pytest.raises(ValueError) as caught:
        next(loader.training_batches(Broken(), iter(draws(4)), 2, workers=1, pin=False))
    assert str(caught.value) == "scan.bin is cut short"
