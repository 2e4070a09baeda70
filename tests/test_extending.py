"""The examples of extending.md, as another package that the page's own commands use."""

import json
import re

import numpy as np
import pytest
from processes import run_forked
from project_files import ROOT, doc_examples

from mmsparse import load_model
from mmsparse.engine import load_checkpoint

PAGE = ROOT / "docs/extending.md"
POINTS = 400
SPY = """
from mmengine.hooks import Hook
from mmsparse.registry import HOOKS

@HOOKS.register_module()
class Spy(Hook):
    graph_safe = True

    def before_train(self, runner):
        assert runner.meddling_hook() is None

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        with open("batches.txt", "a") as file:
            print(*data_batch.ids, *data_batch.sizes, float(outputs["brier"]), file=file)
"""


def frame(seed):
    """Ground, and a brighter stack on it. Every tenth point has no label."""
    rng, labels = np.random.default_rng(seed), np.arange(POINTS) % 2
    ground = rng.uniform([0, 0, 0, 0], [4, 4, 0.05, 0.4], (POINTS, 4))
    stack = rng.uniform([1, 1, 0.1, 0.6], [2, 2, 2, 1], (POINTS, 4))
    points = np.where(labels[:, None], stack, ground).astype(np.float32)
    labels[::10] = -1
    return {"points": points, "labels": labels}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extending")
    for name in ("my_package", "yard/train", "yard/val"):
        (folder / name).mkdir(parents=True)
    for example in doc_examples(PAGE):
        (folder / re.match(r"# (\S+\.py)\n", example)[1]).write_text(example)
    (folder / "spy.py").write_text(SPY)
    with open(folder / "yard.py", "a") as config:
        config.write('custom_imports["imports"].append("spy")\n')
        config.write('custom_hooks.append(dict(type="Spy"))\n')
    for seed, name in enumerate(["train/a", "train/b", "train/c", "train/d", "val/e", "val/f"]):
        np.savez(folder / "yard" / name, **frame(seed))
    np.save(folder / "new.npy", frame(9)["points"])

    for command in re.findall(r"^mmsparse .*", PAGE.read_text(), re.M):
        run_forked(*command.split(), cwd=folder)
    return folder


def test_each_part_has_its_effect_on_training(folder):
    names, sizes, losses = np.loadtxt(folder / "batches.txt", str).T
    assert sorted(names) == sorted("abcd" * 10)
    assert sizes.astype(int).mean() == pytest.approx(0.75 * POINTS, abs=10)
    assert float(losses[-1]) < float(losses[0]) / 5

    weights = load_checkpoint(folder / "work_dirs/yard/latest.pth")["state_dict"]
    assert weights["backbone.0.0.weight"].numel() == 27 * 4 * 24
    assert weights["decode_head.prototypes"].shape == (2, 24)
    assert weights["decode_head.prototypes"].abs().max() == 0.5
    assert len(list(folder.glob("work_dirs/yard/best_worst_accuracy_*.pth"))) == 1


def test_the_score_is_that_of_the_predictions_once_the_package_is_imported(folder):
    code = """
import my_package, mmsparse, numpy as np
model = mmsparse.load_model("work_dirs/yard/best.pth")
np.save("labels", [model.predict(np.load(f"yard/val/{n}.npz")["points"]).labels for n in "ef"])
"""
    (folder / "label.py").write_text(code)
    run_forked("label", cwd=folder)
    truth = frame(0)["labels"]
    worst = 100 * (np.load(folder / "labels.npy") == truth)[:, truth >= 0].mean(1).min()
    assert worst > 90
    scores = json.loads((folder / "scores/metrics.json").read_text())
    assert scores["val"]["worst_accuracy"] == pytest.approx(worst)


def test_the_saved_config_is_enough_to_predict(folder):
    truth = frame(9)["labels"]
    assert (np.load(folder / "predictions/new.npy")[:, -1] == truth)[truth >= 0].mean() > 0.9


def test_the_checkpoint_alone_imports_nothing(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    with pytest.raises(ValueError, match=r"not registered .* give the config file"):
        load_model(folder / "work_dirs/yard/best.pth")
