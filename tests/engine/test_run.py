import errno
import json
import os
import signal

import pytest
import torch
from toy_checkpoints import Calls, assert_same_state
from toy_configs import detector, segmentor

from mmsparse.datasets import SimulatedDataset
from mmsparse.engine import Trainer, evaluate_checkpoint, load_checkpoint, load_config, train


def saved(folder):
    return sorted(path.name for path in folder.glob("step_*"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, train(detector(), folder)


@pytest.mark.parametrize("config", [detector, segmentor])
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, config):
    metrics = train(config(), tmp_path / "whole")
    train(config(), tmp_path / "parts", max_steps=1, resume=True)
    train(config(workers=1, val_interval=2), tmp_path / "parts", max_steps=4, resume=True)
    assert (
        train(load_config(tmp_path / "parts/config.py"), tmp_path / "parts", resume=True) == metrics
    )
    assert saved(tmp_path / "parts") == ["step_000004.pth", "step_000006.pth", "step_000008.pth"]
    assert_same_state(tmp_path / "whole", tmp_path / "parts")
    assert evaluate_checkpoint(config(val_interval=2), tmp_path / "parts/latest.pth") == metrics


def test_a_trainer_makes_a_work_folder_that_is_given_as_text(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    trainer = Trainer(detector(), "~/runs/new")
    trainer.step()
    trainer.save()
    trainer.close()
    trainer.close_log()
    assert saved(tmp_path / "runs/new") == ["step_000001.pth"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_before_it_stops(tmp_path, unbroken, monkeypatch, number):
    step, handler = Trainer.step, signal.getsignal(number)

    def interrupted(self):
        if self.iter == 2:
            signal.raise_signal(number)
        step(self)

    monkeypatch.setattr(Trainer, "step", interrupted)
    with pytest.raises(KeyboardInterrupt, match="after step 3"):
        train(detector(), tmp_path)
    assert signal.getsignal(number) == handler
    train(detector(), tmp_path, resume=True)
    assert_same_state(tmp_path, unbroken[0])


def test_a_file_that_goes_bad_loses_no_steps(tmp_path, monkeypatch):
    load, calls = SimulatedDataset.load, iter(range(10))  # five are measured first

    def failing(self, index):
        if next(calls) == 9:
            raise ValueError("scan.bin is cut short")
        return load(self, index)

    monkeypatch.setattr(SimulatedDataset, "load", failing)
    with pytest.raises(ValueError, match="cut short"):
        train(detector(), tmp_path)
    assert saved(tmp_path) == ["step_000002.pth"]


def test_a_diverged_run_saves_nothing(tmp_path):
    with pytest.raises(FloatingPointError, match="samples were train-"):
        train(detector(optimizer__lr=1e30), tmp_path)
    assert not saved(tmp_path)


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    train(detector(keep_checkpoints=1), tmp_path, max_steps=1)
    fsync = os.fsync

    def full(descriptor):
        if os.fstat(descriptor).st_size > 10**5:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"cannot write .*step_000002\.pth.*No space"):
        train(detector(keep_checkpoints=1), tmp_path, max_steps=2, resume=True)
    assert load_checkpoint(tmp_path / "latest.pth")["step"] == 1


def test_the_checkpoint_is_plain_data(unbroken):
    folder, metrics = unbroken
    contents = torch.load(folder / "step_000008.pth", weights_only=True)
    assert (contents["format"], contents["version"]) == ("mmsparse.checkpoint", 2)
    assert contents["weight_layout"] == "out,*kernel,in"
    assert contents["sampler"] == {"position": 16, "length": 5}
    assert load_config(json.loads(json.dumps(contents["config"]))).model == detector().model
    trained, scored = map(json.loads, (folder / "scalars.jsonl").read_text().splitlines())
    assert trained["train"]["loss"] > 0 and scored == {"version": 1, "step": 8, "val": metrics}
    assert "BEV AP" in (folder / "train.log").read_text()


def test_an_earlier_run_is_never_overwritten_or_continued_differently(unbroken):
    folder, _ = unbroken
    before = [(folder / name).read_bytes() for name in ("latest.pth", "config.py")]
    with pytest.raises(FileExistsError, match="--resume"):
        train(detector(seed=1), folder)
    with pytest.raises(ValueError, match=r"began with optimizer\.lr=0\.001, not 0\.5"):
        train(detector(optimizer__lr=0.5), folder, resume=True)
    with pytest.raises(ValueError, match="began with seed=0, not 1"):
        train(detector(seed=1), folder, resume=True)
    assert [(folder / name).read_bytes() for name in ("latest.pth", "config.py")] == before


def test_a_run_can_be_lengthened(tmp_path):
    train(detector(epochs=1), tmp_path)
    train(detector(epochs=2), tmp_path, resume=True)
    assert saved(tmp_path) == ["step_000003.pth", "step_000005.pth"]


def test_scoring_refuses_a_config_that_the_weights_do_not_belong_to(unbroken):
    checkpoint = unbroken[0] / "latest.pth"
    for key, value in (
        ("voxel_size", [0.4, 0.4, 0.2]),
        ("classes", ["Cyclist", "Pedestrian", "Car"]),
    ):
        with pytest.raises(ValueError, match=f"trained with model.{key}="):
            evaluate_checkpoint(load_config(detector(**{key: value}).source), checkpoint)
    with pytest.raises(ValueError, match=r"does not fit the config: neck\.deblocks\.0\.0\.weight"):
        evaluate_checkpoint(detector(model__neck__channels=[8, 8]), checkpoint)
    with pytest.raises(ValueError, match=r"optimizer\.lr only affects training"):
        evaluate_checkpoint(detector(optimizer__lr=0.5), checkpoint)


def test_files_that_are_not_our_checkpoints_are_refused(unbroken, tmp_path):
    good, path = unbroken[0] / "latest.pth", tmp_path / "bad.pth"
    for data in (b"", b"text", good.read_bytes()[:5000]):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"bad\.pth is damaged"):
            load_checkpoint(path)
    for contents, message in [
        ({"state_dict": {}}, "not an mmsparse checkpoint"),
        (load_checkpoint(good) | {"version": 3}, "format version 3"),
        (load_checkpoint(good) | {"weight_layout": "*kernel,in,out"}, "unknown weight layout"),
        (load_checkpoint(good) | {"extra": Calls(os.mkdir, (str(tmp_path / "ran"),))}, "damaged"),
    ]:
        torch.save(contents, path)
        with pytest.raises(ValueError, match=message):
            load_checkpoint(path)
    assert not (tmp_path / "ran").exists()
