"""What is scored, given what a checkpoint was trained on."""

import re
import shutil

import numpy as np
import pytest
from own_folders import box_lines, detection_folder, save, save_csv, tile, yard

from mmsparse.__main__ import main
from mmsparse.checkpoints.files import save_checkpoint
from mmsparse.engine import load_checkpoint
from mmsparse.io import Boxes, write_boxes

CHECKPOINT = "work_dirs/data/latest.pth"
QUICK = "--max-steps=1", "--cfg-options", "device=cpu"


def add_yard(folder, name, seed):
    points, boxes, names = yard(seed)
    save(folder / f"points/{name}.npy", points)
    save(folder / f"labels/{name}.txt", box_lines(boxes, names))


@pytest.fixture
def scored(monkeypatch):
    """Runs `test`, and gives its table's number of frames and its note."""
    said = []
    monkeypatch.setattr("mmsparse.evaluation.base.print_log", lambda text, _: said.append(text))

    def run(*options):
        assert main(["test", CHECKPOINT, *options]) == 0
        table = next(text for text in reversed(said) if text.startswith("Scores of"))
        count, note = re.match(r"Scores of (\d+) [^,]+, in %(?: \((.*)\))?", table).groups()
        return int(count), note

    return run


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Five yards, of which a detector has trained on the first four."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmsparse.visualization.draw_cloud", lambda *args, **kwargs: None)
    detection_folder(tmp_path / "data")
    assert main(["init", "data"]) == 0
    assert main(["train", "data.py", *QUICK, "voxel_size=[0.5,0.5,0.25]"]) == 0
    return tmp_path / "data"


def test_training_data_never_becomes_validation_data(data, scored, capsys):
    assert scored() == (1, None)
    assert scored("--cfg-options", "val_dataset.split=train") == (4, "all are training data")
    assert scored("--cfg-options", "val_dataset.split=all") == (5, "4 of them are training data")
    for folder, suffix in (("points", ".npy"), ("labels", ".txt")):  # it now comes last
        (data / folder / f"0{suffix}").rename(data / folder / f"z{suffix}")
    assert scored() == (1, None)
    assert main(["train", "work_dirs/data/config.py", "--resume", "--max-steps=2"]) == 1
    assert "the training data has changed" in capsys.readouterr().err
    for index in range(3):
        add_yard(data, f"00{index}", 10 + index)
    assert scored() == (4, None)
    assert scored("--data-root", str(shutil.move(data, "moved"))) == (4, None)


def test_another_folder_is_scored_whole_unless_it_states_a_split(data, scored, tmp_path):
    for index in range(6):
        add_yard(tmp_path / "other", f"h{index}", 3 + index)
    assert scored("--data-root", "other") == (6, "1 of them are training data")
    save(tmp_path / "other/val.txt", "h4\nh5\n")
    assert scored("--data-root", "other") == (2, None)


def test_edited_clouds_stay_training_data(data, scored, tmp_path):
    copy = shutil.copytree(data, tmp_path / "copy")
    assert scored("--data-root", "copy") == (5, "4 of them are training data")
    for path in list(copy.glob("points/*.npy")):
        points = np.load(path)[::-1]
        np.savetxt(path.with_suffix(".txt"), points, "%.6f")
        np.save(data / "points" / path.name, points[1:])
        path.unlink()
    assert scored("--data-root", "copy") == (5, "4 of them are training data")
    assert scored() == (1, None)
    assert scored("--cfg-options", "val_dataset.split=all") == (5, "4 of them are training data")


def test_labels_from_a_model_are_named_in_the_table(data, scored):
    _, boxes, names = yard(4)
    write_boxes(data / "labels/4.json", Boxes(boxes, names, np.full(len(names), 0.6)))
    (data / "labels/4.txt").unlink()
    assert scored() == (1, "the labels of points/4.npy carry scores, so a model predicted them")


def test_a_checkpoint_without_the_record_says_so(data, scored):
    contents = load_checkpoint(CHECKPOINT)
    del contents["trained_on"]
    save_checkpoint(data.parent / CHECKPOINT, contents)
    assert scored() == (1, "the checkpoint does not record whether they are training data")


def test_blocks_that_were_trained_on_stay_out(tmp_path, monkeypatch, scored, capsys):
    monkeypatch.chdir(tmp_path)
    xyz, values = tile(count=2000)
    save_csv(tmp_path / "data/a.csv", xyz, label=values)
    assert main(["init", "data"]) == main(["train", "data.py", *QUICK]) == 0
    held, _ = scored()
    save_csv(tmp_path / "data/a.csv", xyz, label=np.where(xyz[:, 0] < xyz[:, 0].mean(), 2, 5))
    assert scored() == (held, None)
    assert main(["test", CHECKPOINT, "--cfg-options", "block_size=11"]) == 1
    assert "was trained on every labelled cloud" in capsys.readouterr().err
    save_csv(tmp_path / "data/a.csv", xyz[1:], label=values[1:])
    assert main(["test", CHECKPOINT]) == 1
    assert "edited clouds count as seen, as in a.csv" in capsys.readouterr().err


def test_the_users_files_in_a_work_folder_are_kept(data, tmp_path, capsys):
    text = (tmp_path / "data.py").read_text() + "# notes\n"
    own = save(tmp_path / "exp/config.py", text)
    assert main(["train", str(own), "--work-dir=exp", *QUICK, "epochs=2"]) == 0
    assert main(["train", "exp/config_2.py", "--resume", "--max-steps=2"]) == 0
    assert own.read_text() == text and load_checkpoint("exp/latest.pth")["step"] == 2
    assert sorted(path.name for path in own.parent.glob("*.py")) == ["config.py", "config_2.py"]
    save(tmp_path / "exp/metrics.json", "{}")
    assert main(["test", "exp/latest.pth", "--work-dir=exp"]) == 1
    assert "was not written by mmsparse" in capsys.readouterr().err
