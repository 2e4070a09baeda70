from itertools import islice
from unittest import mock

import pytest
import torch
from processes import run_python
from toy_configs import detector, pointpillars

from mmsparse.engine import loader, train
from mmsparse.engine.train_loop import TrainLoop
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


@pytest.mark.parametrize(
    ("settings", "first_plain_step"),
    [
        (dict(workers=1), 5),  # 5 samples in pairs: the third epoch starts with the sixth step
        (dict(schedule=None, param_scheduler=[dict(type="StepLR", step_size=1)]), 6),
    ],
)
def test_pasting_stops_for_the_last_epochs_also_on_resuming(tmp_path, settings, first_plain_step):
    paste = dict(type="PasteObjects", fill_to=dict(Car=50), min_points=1, skip_last_epochs=1)
    config = pointpillars(train_dataset__pipeline=[paste], val_dataset=None, **settings)
    plain = DATASETS.build(config.train_dataset | {"pipeline": []})
    own, pasted = {sample["id"]: len(sample["boxes"]) for sample in plain}, []
    prepare = TrainLoop._prepare

    def watched(loop, batch):
        pasted.append((batch["labels"] >= 0).sum().item() > sum(own[name] for name in batch.ids))
        return prepare(loop, batch)

    with mock.patch.object(TrainLoop, "_prepare", watched):
        for steps in (7, None):
            train(config, tmp_path, max_steps=steps, resume=True)
    assert pasted == [True] * first_plain_step + [False] * 3
    assert len(DATASETS.build(config.train_dataset)[0]["boxes"]) > own[plain.ids[0]]


def test_a_workers_error_arrives_unchanged():
    class Broken:
        def sample(self, index, seed):
            raise ValueError("scan.bin is cut short")

    with pytest.raises(ValueError) as caught:
        next(loader.training_batches(Broken(), iter(draws(4)), 2, workers=1, pin=False))
    assert str(caught.value) == "scan.bin is cut short"


UNGUARDED_SCRIPT = """
import multiprocessing, os
from mmsparse.datasets import SimulatedDataset
from mmsparse.engine import loader

class Unpicklable(SimulatedDataset):
    def __reduce__(self):
        raise AssertionError("the dataset was copied")

scenes = Unpicklable("a", length=2, pipeline=[lambda sample: sample | {"id": os.getpid()}])
never_closed = []
for method in ("spawn", "forkserver"):  # the second is Python 3.14's default
    multiprocessing.set_start_method(method, force=True)
    draws = loader.training_draws(2, 0, 0)
    never_closed.append(loader.training_batches(scenes, draws, 1, workers=1, pin=False))
    print(int(next(never_closed[-1]).ids[0]) != os.getpid())
"""


def test_workers_share_the_dataset_and_end_with_the_script(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    assert run_python(tmp_path / "script.py", timeout=120).stdout.split() == ["True", "True"]


def test_workers_leave_the_parents_garbage_alone(tmp_path):
    """It may hold CUDA objects, and a fork that frees one aborts."""
    code = """
import gc, os
from mmsparse.engine.loader import evaluation_samples

class Garbage:
    def __init__(self):
        self.cycle, self.pid = self, os.getpid()
    def __del__(self):
        if os.getpid() != self.pid:
            open("freed by a worker", "w").close()

class Data:
    def sample(self, index, seed):
        gc.collect()
        return gc.isenabled()

os.register_at_fork(before=Garbage, after_in_child=lambda: gc.set_threshold(1, 1, 1))
assert list(evaluation_samples(Data(), range(2), workers=1)) == [True, True] and gc.isenabled()
"""
    run_python("-c", code, cwd=tmp_path)
    assert not (tmp_path / "freed by a worker").exists()
