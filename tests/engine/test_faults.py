"""Kills, full disks, and damaged or hostile files, met through the commands."""

import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from disk import full_disk
from own_folders import detection_folder, save, yard
from processes import run_python
from toy_checkpoints import Calls

import mmsparse
from mmsparse.__main__ import main
from mmsparse.checkpoints.files import save_checkpoint
from mmsparse.checkpoints.foreign import load_foreign_checkpoint
from mmsparse.config.stored import load_stored_config, write_config
from mmsparse.engine import Trainer, load_checkpoint, load_config
from mmsparse.export.description import describe

RELEASED = Path(__file__).with_name("released")
SECOND = RELEASED / "second_v1.pth"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """The folder holds a run of three steps in `run`, and a cloud."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmsparse.engine.trainer.draw_records", lambda folder: None)
    save_checkpoint(Path("run/step_000003.pth"), contents := load_checkpoint(SECOND))
    Path("run/latest.pth").symlink_to("step_000003.pth")
    write_config(Path("run"), load_stored_config(contents))
    np.save("cloud.npy", yard(0)[0] / [1, 1, 1, 255])


@pytest.fixture
def fault(capsys):
    """Runs a command that must fail, and gives all that it wrote to stderr."""

    def run(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 1
        return capsys.readouterr().err

    return run


RESUME = ["train", "run/config.py", "--resume", "--max-steps=4"]


def test_a_run_that_is_killed_at_any_moment_ends_as_an_unbroken_one():
    script = Path(__file__).with_name("killed_runs.py")
    run_python(script, timeout=900, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")


@pytest.mark.parametrize(
    ("long", "message"),
    [
        (None, "cannot write run/step_000004.pth"),
        ("train.log", "cannot write run/step_000004.pth"),
        ("scalars.jsonl", "run/scalars.jsonl"),
    ],
)
def test_a_full_disk_stops_training_in_one_line_and_loses_nothing(fault, long, message):
    size = 20_000
    if long:
        Path("run", long).write_text("\n" * (size - 9))
    before = Path("run/latest.pth").read_bytes()
    with full_disk(size):
        said = fault(*RESUME)
    assert said.replace(f"{Path.cwd()}/", "") == f"error: {message}: File too large\n"
    assert Path("run/latest.pth").read_bytes() == before and not list(Path().rglob("*.partial"))
    assert main(RESUME) == 0 and load_checkpoint("run/latest.pth")["step"] == 4


def test_a_full_disk_leaves_the_last_prediction(fault):
    command = ["predict", str(SECOND), "cloud.npy", "--pictures=0", "--device=cpu", "--redo"]
    assert main(command) == 0
    before = Path("predictions/cloud.json").read_bytes()
    with full_disk(10):
        said = fault(*command)
    assert said == "error: predictions/cloud.json: File too large\n"
    assert Path("predictions/cloud.json").read_bytes() == before and main(command) == 0


@pytest.mark.parametrize(
    ("name", "losses"), [("second", [1.953100, 1.843969]), ("minkunet", [1.036022, 0.993161])]
)
def test_checkpoints_of_the_first_release_go_on_as_they_did_there(name, losses):
    """That release saved them after three steps, and gave these losses in the next two."""
    contents = load_checkpoint(path := RELEASED / f"{name}_v1.pth")
    trainer = Trainer(load_stored_config(contents))
    trainer.load_state_dict(contents)
    for loss in losses:
        trainer.step()
        assert trainer.read_log()["loss"] == pytest.approx(loss, rel=1e-4)
    model = mmsparse.load_model(path, device="cpu")
    torch.testing.assert_close(model.module.state_dict(), contents["state_dict"], rtol=0, atol=0)
    assert main(["test", str(path)]) == 0


def test_a_changed_byte_among_the_weights_is_noticed(fault):
    data = bytearray(Path("run/latest.pth").read_bytes())
    weight = load_checkpoint(SECOND)["state_dict"]["neck.deblocks.0.1.running_var"]
    data[data.index(weight.numpy().tobytes())] ^= 1
    (path := Path("run/step_000004.pth")).write_bytes(data)
    Path("run/latest.pth").unlink()
    assert "move it away to go on from step_000003.pth" in fault(*RESUME)
    for load in (mmsparse.load_model, load_foreign_checkpoint):
        with pytest.raises(ValueError, match=r"step_000004\.pth is damaged"):
            load(path)


HOSTILE = {
    "pickle": lambda config: config["model"].update(neck=Calls(os.mkdir, ("ran",))),
    "class": lambda config: config["model"].update(neck={"type": bytearray}),
    "dotted": lambda config: config["model"].update(neck={"type": "planted.Thing"}),
    "module": lambda config: config["model"].update(neck={"type": "planted"}),
    "scope": lambda config: config["model"]["neck"].update(_scope_="planted"),
    "transform": lambda config: config["train_dataset"].update(pipeline=[{"type": "planted.A"}]),
    "metric": lambda config: config.update(metric={"type": "planted.Thing"}),
    "imports": lambda config: config.update(custom_imports={"imports": ["planted"]}),
    "default scope": lambda config: config.update(default_scope="planted"),
    "hook": lambda config: config.update(custom_hooks=[{"type": "planted.Thing"}]),
    "default hook": lambda config: config.update(default_hooks={"a": {"type": "planted.Thing"}}),
    "optimizer": lambda config: config.update(optim_wrapper={"constructor": "planted.Thing"}),
    "base": lambda config: config.update(_base_=["planted.py"]),
    "backend": lambda config: config.update(vis_backends=[{"type": "planted"}]),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_no_command_runs_or_imports_what_a_checkpoint_names(tmp_path, monkeypatch, kind):
    Path("planted.py").write_text("import os\nos.mkdir('ran')\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("mmsparse.export.write.write", lambda model, *_: describe(model))
    contents, path = load_checkpoint(SECOND), "run/step_000003.pth"
    HOSTILE[kind](contents["config"])
    save_checkpoint(Path(path), contents)
    for command in (
        ["test", path],
        ["test", "run/config.py", path],
        ["predict", path, "cloud.npy", "--pictures=0", "--device=cpu"],
        ["export", path, "a.pt2"],
        ["convert", "run/config.py", path, "b.pth"],
        RESUME,
        ["train", "run/config.py", "--from", path, "--work-dir=tuned", "--max-steps=1"],
    ):
        assert main(command) in (0, 1) and not os.path.exists("ran"), command
    assert "planted" not in Path("run/config.py").read_text()


def test_a_runs_config_file_reads_back_whatever_its_values():
    texts = ["{{ fileDirname }}", "{{$HOME:x}}", "{{{_base_.a}}}", "'\"\n\\{{ é " * 30]
    source = load_checkpoint(SECOND)["config"]
    source["classes"] += texts
    source["optimizer"]["clip_norm"] = math.inf
    write_config(Path("run"), load_config(source))
    assert load_config("run/config.py").source == source


def test_a_damaged_cloud_or_label_file_is_named_by_train_and_predict(tmp_path, fault):
    root = detection_folder(tmp_path / "data")
    assert main(["init", "data"]) == 0
    cloud, labels = root / "points/1.npy", root / "labels/2.txt"
    cloud.write_bytes(cloud.read_bytes()[:-100])
    labels.write_text(labels.read_text()[:-40])
    said = fault("train", "data.py", "--cfg-options", "device=cpu", "val_dataset.split=all")
    assert f"{cloud}: truncated" in said and f"{labels}, line 4" in said

    save(Path("text.csv"), "x,y,z,intensity\n1,2,3,4\n1,2,3,4\n1,2\n")
    files = ["data/points/1.npy", "text.csv", "cloud.npy"]
    cut, text, total = fault("predict", SECOND, *files, "--pictures=0").splitlines()[-3:]
    assert "1.npy: truncated" in cut and "text.csv, line 4" in text
    assert total == "error: 2 of 3 clouds failed" and Path("predictions/cloud.json").exists()


def test_outputs_that_are_not_finite_name_each_cloud(fault):
    contents = load_checkpoint(SECOND)
    for key, weight in contents["state_dict"].items():
        if key.startswith("bbox_head") and key.endswith("bias"):
            weight.fill_(math.nan)
    save_checkpoint(Path("nan.pth"), contents)
    said = fault("predict", "nan.pth", "cloud.npy", shutil.copy("cloud.npy", "other.npy"))
    assert "error: cloud.npy: " in said and "error: other.npy: " in said
