"""From a folder to predictions, by the commands and by `load_model`."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from own_folders import FAR, box_lines, detection_folder, save, save_csv, tile, yard
from toy_configs import detector, segmentor

import mmsparse
from mmsparse.__main__ import main
from mmsparse.checkpoints.files import save_checkpoint
from mmsparse.config.schema import build_section
from mmsparse.datasets.encoding import Encoding
from mmsparse.datasets.folder.layout import find_layout
from mmsparse.engine import Trainer, load_checkpoint, load_config
from mmsparse.inference import Predictor
from mmsparse.io import read_boxes, read_class_names, read_points
from mmsparse.models import Batch


def command(*arguments):
    return main([str(argument) for argument in arguments])


def predict(*arguments):
    return command("predict", "--pictures=0", *arguments)


def init_and_train(folder, *options):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("MMSPARSE_CACHE", str(folder / "cache"))
        assert command("init", "data") == 0
        assert command("train", "data.py", "--cfg-options", "device=cpu", *options) == 0
    return folder / "work_dirs/data/latest.pth"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def yards(tmp_path_factory):
    """A detector of frames that include an empty label file, and an empty cloud."""
    folder = tmp_path_factory.mktemp("yards")
    detection_folder(folder / "data", 6)
    save(folder / "data/labels/0.txt", "")
    save(folder / "data/labels/1.txt", "")
    save(folder / "data/points/1.npy", np.zeros((0, 4)))
    options = "epochs=2", "voxel_size=[0.25,0.25,0.25]", "model.bbox_head.score_threshold=0"
    return folder, init_and_train(folder, *options)


@pytest.fixture(scope="module")
def forest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forest")
    xyz, values = tile()
    save_csv(folder / "data/tile.csv", xyz, label=values)
    stages = ("encoder_channels", 16), ("decoder_channels", 16), ("encoder_blocks", 1)
    options = [f"model.backbone.{key}=[{n}]" for key, n in (*stages, ("decoder_blocks", 1))]
    return folder, init_and_train(folder, "epochs=8", "batch_size=2", *options)


def test_three_commands_label_an_unseen_tile(forest, tmp_path, device):
    xyz, values = tile(1)
    xyz += [9000, -4000, 700]
    source = save_csv(tmp_path / "new.csv", xyz, ring=np.arange(len(xyz)))
    before = source.read_bytes()
    assert command("predict", forest[1], source, "--device", device) == 0
    written = read_points("predictions/new.csv")
    assert (written.fields["label"] == values).mean() > 0.98
    assert (written.xyz == xyz).all() and (written.fields["ring"] == np.arange(len(xyz))).all()
    assert read_class_names("predictions/new.csv") == {2: "class 2", 5: "class 5"}
    assert source.read_bytes() == before
    for picture in (tmp_path / "predictions/new.png", forest[0] / "data_preview.png"):
        assert picture.read_bytes().startswith(b"\x89PNG")


def test_arrays_keep_their_rows(forest):
    model, (xyz, values) = mmsparse.load_model(forest[1], device="cpu"), tile(2, count=3000)
    xyz[7, 1], values[7] = np.nan, -1
    found = model.predict(torch.from_numpy(xyz))
    assert found.boxes is None and found.labels[7] == -1 and (found.values == values).mean() > 0.97
    assert (found.labels == 1).tolist() == (found.values == 5).tolist()
    assert [model.predict(xyz[:count]).labels.shape for count in (0, 1)] == [(0,), (1,)]
    with pytest.raises(
        ValueError, match=r"takes \(N, 3\) numbers \(x, y, z\), not float64 \(3000, 2"
    ):
        model.predict(xyz[:, :2])


def test_show_and_test_agree_on_the_errors_of_merged_and_unknown_values(forest, tmp_path, capsys):
    xyz, values = tile(3, count=3000)
    values[:200], values[200:300] = 4, 9
    save_csv(tmp_path / "site/a.csv", xyz, label=values)
    contents = load_checkpoint(forest[1])
    contents["config"]["label_values"]["class 5"] = [5, 4]
    save_checkpoint(tmp_path / "merged.pth", contents)
    assert command("test", "merged.pth", "--data-root", "site", "--work-dir", ".") == 0
    scores = json.loads((tmp_path / "metrics.json").read_text())["details"]["files"]["a.csv"]
    wrong = round(scores["points"] * (1 - scores["accuracy"] / 100))
    assert predict("merged.pth", "site") == 0
    assert command("show", "predictions/a.csv", "--labels", "site", "-o", "a.html") == 0
    assert wrong > 20 and f" {wrong} of 2,900 scored points are wrong" in capsys.readouterr().out


def test_test_needs_no_config(forest, tmp_path):
    assert command("test", forest[1], "--work-dir", ".") == 0
    assert json.loads((tmp_path / "metrics.json").read_text())["val"]["mIoU"] > 95


def scores_of(checkpoint, root, *options):
    failed = command("test", checkpoint, "--data-root", root, "--work-dir=scores", *options)
    return None if failed else json.loads(Path("scores/metrics.json").read_text())["val"]


def test_test_refuses_other_units_until_they_are_stated(yards, tmp_path, capsys):
    (folder, checkpoint), (points, boxes, names) = yards, yard(9)
    for name, factors in (("same", 1), ("bright", [1, 1, 1, 40]), ("mm", [1000, 1000, 1000, 1])):
        save(tmp_path / name / "a.npy", points * factors)
        save(tmp_path / name / "a.txt", box_lines(boxes, names))
    assert scores_of(checkpoint, "mm") is None
    assert "convert it in its files" in capsys.readouterr().err
    assert scores_of(checkpoint, "bright") is None
    assert "--cfg-options fields.intensity=DIVISOR" in capsys.readouterr().err
    divisor = 40 * load_config(folder / "data.py").val_dataset["fields"]["intensity"]
    stated = scores_of(checkpoint, "bright", "--cfg-options", f"fields.intensity={divisor}")
    assert stated and stated == scores_of(checkpoint, "same")
    assert scores_of(checkpoint, "bright", "--no-check")


def test_test_refuses_boxes_whose_z_is_their_middle(yards, tmp_path, capsys):
    def lifted(boxes, names):
        return boxes + np.outer(boxes[:, 5] / 2, np.arange(7) == 2), names

    root = detection_folder(tmp_path / "lifted", 2, lifted)
    assert scores_of(yards[1], root) is None
    assert "--cfg-options val_dataset.box_z=centre" in capsys.readouterr().err
    stated = scores_of(yards[1], root, "--cfg-options", "val_dataset.box_z=centre")
    assert stated and stated == scores_of(yards[1], detection_folder(tmp_path / "plain", 2))


def test_predictions_match_the_datasets_own_samples(yards):
    folder, checkpoint = yards
    model = mmsparse.load_model(checkpoint, device="cpu")
    sample = build_section("val_dataset", load_config(folder / "data.py").val_dataset)[0]
    with torch.no_grad():
        (expected,) = model.module.predict(model.module.prepare(Batch.pack([sample])))
    for points in (folder / "data/points/5.npy", yard(5)[0]):
        found = model.predict(points)
        assert len(found.boxes) and (found.boxes == expected["boxes"]).all()
    assert model.predict(np.zeros((0, 4))).boxes.shape == (0, 7)


@pytest.mark.parametrize(("kind", "suffix"), [("json", ".json"), ("kitti", ".txt")])
def test_box_files(yards, kind, suffix):
    folder, checkpoint = yards
    options = "--min-score=0", "--format", kind, "--device=cpu"
    assert predict(checkpoint, folder / "data", *options) == 0
    found = mmsparse.load_model(checkpoint, device="cpu").predict(yard(3)[0])
    written = read_boxes(f"predictions/3{suffix}")
    np.testing.assert_allclose(written.boxes[:, :6], found.boxes[:, :6], atol=1e-4)
    np.testing.assert_allclose(written.scores, found.scores, atol=1e-4)
    assert len(read_boxes(f"predictions/1{suffix}")) == 0


def test_nothing_of_the_users_is_overwritten(yards, forest, tmp_path, capsys):
    def refused(message, *arguments):
        files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
        assert predict(*arguments) == 1 and message in capsys.readouterr().err
        assert files == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    a, b = (save(tmp_path / f"{name}/0.npy", yard(0)[0]) for name in "ab")
    (tmp_path / "link").symlink_to("a")
    refused("would overwrite the input", forest[1], a, "--out", "link")
    save(tmp_path / "labels/0.json", "[]")
    refused("is not an unedited prediction", yards[1], a, "--out", "labels")
    refused("would both give", yards[1], *(save(tmp_path / f"{n}.xyz", "1 2 3 4\n") for n in "cC"))

    assert predict(yards[1], a) == predict(yards[1], a) == 0  # its own work is replaced
    refused("is not an unedited prediction", yards[1], b)
    save(tmp_path / "predictions/0.json", "[]")
    refused("is not an unedited prediction", yards[1], a)
    assert predict(yards[1], a, b) == 0
    assert all((tmp_path / f"predictions/{name}/0.json").exists() for name in "ab")


def test_predictions_do_not_become_training_data(forest, tmp_path):
    save_csv(tmp_path / "a.csv", tile(count=50)[0])
    assert predict(forest[1], ".", "-o", "out") == predict(forest[1], ".", "-o", "out") == 0
    assert [path.name for path in (tmp_path / "out").rglob("*.csv")] == ["a.csv"]


def test_a_prediction_hides_only_itself_until_it_is_corrected(yards, tmp_path):
    def labelled(root):
        return [frame.name for frame in find_layout(root).frames if frame.boxes]

    root = detection_folder(tmp_path / "site", 1)
    new = save(root / "points/new.npy", yard(9)[0])
    assert predict(yards[1], new, "-o", root / "points") == 0
    copied = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)
    assert labelled(root) == labelled(copied) == ["points/0.npy"]
    save(root / "points/new.json", "[]")
    assert labelled(root) == ["points/0.npy", "points/new.npy"]


def test_every_cloud_of_a_folder_is_predicted(yards, tmp_path):
    points, boxes, names = yard(0)
    save(tmp_path / "in/a.npy", points)
    save(tmp_path / "in/a_boxes.npy", points)
    points.astype("<f4").tofile("in/a.bin")
    np.savetxt("in/a.txt", np.c_[points, -np.ones((len(points), 4))])
    save(tmp_path / "in/a.csv", box_lines(boxes, names))
    with pytest.warns(UserWarning, match=r"labels: a\.csv$"):
        assert predict(yards[1], "in") == 0
    written = sorted(path.name for path in tmp_path.glob("predictions/a*"))
    assert written == ["a.bin.json", "a.npy.json", "a.txt.json", "a_boxes.json"]


def test_input_in_other_units_stops_the_command(yards, tmp_path, capsys):
    source = save(tmp_path / "a.npy", yard(5)[0] * [1000, 1000, 1000, 1 / 255])
    assert predict(yards[1], source) == 1 and "--divide xyz=1000" in capsys.readouterr().err
    options = "--divide=xyz=1000", "--divide=intensity=1/255", "--min-score=0", "--device=cpu"
    assert predict(yards[1], source, *options) == 0
    found = mmsparse.load_model(yards[1], device="cpu").predict(yard(5)[0])
    np.testing.assert_allclose(read_boxes("predictions/a.json").scores, found.scores, atol=1e-4)


def test_another_models_class_names_are_kept(forest, tmp_path, capsys):
    contents = load_checkpoint(forest[1])
    contents["config"] |= {"classes": ["a", "b"], "label_values": {"a": 2, "b": 5}}
    save_checkpoint(tmp_path / "other.pth", contents)
    a, b = (save_csv(tmp_path / f"{name}.csv", tile(count=50)[0]) for name in "ab")
    assert predict(forest[1], a) == 0
    assert predict("other.pth", b) == 1 and "names other classes" in capsys.readouterr().err
    assert read_class_names("predictions/a.csv") == {2: "class 2", 5: "class 5"}
    assert predict("other.pth", a, b) == 0
    assert read_class_names("predictions/a.csv") == {2: "a", 5: "b"}


def test_labels_of_an_unnamed_column_replace_no_real_field(forest, tmp_path):
    contents = load_checkpoint(forest[1])
    contents["config"]["train_dataset"]["label_field"] = "intensity"
    save_checkpoint(tmp_path / "other.pth", contents)
    source = save_csv(tmp_path / "a.csv", tile(count=50)[0], intensity=np.arange(100, 150))
    assert predict("other.pth", source) == 0
    fields = read_points("predictions/a.csv").fields
    assert fields["intensity"].tolist() == [*range(100, 150)] and set(fields["label"]) <= {2, 5}


def test_a_bad_cloud_does_not_stop_the_others(yards, tmp_path, capsys):
    bare, good = save(tmp_path / "a.npy", yard(0)[0][:, :3]), save(tmp_path / "b.npy", yard(0)[0])
    assert predict(yards[1], bare, good) == 1 and (tmp_path / "predictions/b.json").exists()
    assert f"error: {bare} has no field intensity" in capsys.readouterr().err


def test_a_broken_link_does_not_stop_its_folder(yards, tmp_path, capsys):
    save(tmp_path / "new/b.npy", yard(0)[0])
    (tmp_path / "new/a.npy").symlink_to("gone")
    assert predict(yards[1], tmp_path / "new") == 1 and (tmp_path / "predictions/b.json").exists()
    assert "a.npy" in capsys.readouterr().err


def test_labels_that_are_names_come_back_as_names(tmp_path):
    xyz, values = tile(count=400)
    save(tmp_path / "data/a.npy", xyz)
    save(tmp_path / "data/a.labels", "\n".join(np.where(values == 2, "bare earth", "tree")))
    assert predict(init_and_train(tmp_path, "epochs=1"), "data/a.npy") == 0
    lines = (tmp_path / "predictions/a.labels").read_text().splitlines()
    assert len(lines) == 400 and set(lines) <= {"bare earth", "tree"}


class Oracle(torch.nn.Module):
    """Finds a box at each point, a little off, as a real detector does."""

    classes, in_channels, bbox_head, point_range = ("pole",), 3, None, (-7, -7, -9, 7, 7, 9)

    def prepare(self, batch):
        return batch["points"].numpy()

    def predict(self, xyz):
        boxes = np.column_stack([xyz, np.ones((len(xyz), 3)), np.zeros(len(xyz))])
        boxes[:, :2] *= 1.02
        return [dict(boxes=boxes, scores=np.ones(len(xyz), "f4"), labels=np.zeros(len(xyz), int))]


def test_objects_on_the_seams_of_blocks_are_found_once():
    xy = np.mgrid[0:41:5, 0:41:5].reshape(2, -1).T
    xyz = np.column_stack([xy, xy[:, 0] / 10]) + FAR
    found = Predictor(Oracle(), Encoding(block_size=10)).predict(xyz)
    distances = np.linalg.norm(found.boxes[:, None, :3] - xyz, axis=2)
    assert len(found.boxes) == len(xyz) and distances.min(0).max() < 0.2


def test_a_checkpoint_of_any_config_loads(tmp_path):
    config = detector()
    with contextlib.closing(Trainer(config)) as trainer:
        save_checkpoint(tmp_path / "a.pth", trainer.state_dict())
    for given in (None, config):
        model = mmsparse.load_model("a.pth", given, torch.device("cpu"))
        assert model.classes == ("Car", "Pedestrian", "Cyclist") and not model.module.training
        assert torch.equal(next(model.module.parameters()), next(trainer.model.parameters()))


def test_a_semantickitti_model_writes_raw_ids(tmp_path):
    section = dict(type="SemanticKittiDataset", data_root="${data_root}", classes="${classes}")
    config = segmentor(
        classes=["road", "other-vehicle"], train_dataset=dict(section, split="train")
    )
    model = build_section("model", config.model)
    torch.nn.init.constant_(model.decode_head.conv_seg.bias[1:], 1e4)
    save_checkpoint(tmp_path / "a.pth", {"config": config.source, "state_dict": model.state_dict()})
    yard(0)[0].astype("f4").tofile("scan.bin")
    assert predict("a.pth", "scan.bin") == 0
    assert np.fromfile("predictions/scan.label", "<u4").tolist() == [20] * len(yard(0)[0])


@pytest.mark.parametrize("place", ["model", "neck", "reference", "val_dataset"])
def test_a_stored_config_is_never_run(yards, tmp_path, capsys, place):
    contents, call = load_checkpoint(yards[1]), dict(type="os.makedirs", name="made")
    config = contents["config"]
    if place == "reference":
        config |= {"kind": "os.makedirs", "model": dict(call, type="${kind}")}
    else:
        (config["model"] if place == "neck" else config)[place] = call
    save_checkpoint(tmp_path / "a.pth", contents)
    assert command("test", "a.pth") == 1 and "'os.makedirs'" in capsys.readouterr().err
    assert predict("a.pth", yards[0] / "data/points/2.npy") == (place != "val_dataset")
    assert not os.path.exists("made")


def test_empty_and_out_of_range_frames_train_and_count(yards, tmp_path):
    """A normal frame, one with an empty label file and one whose boxes are all out of range."""
    root = detection_folder(tmp_path / "three", 3)
    save(root / "labels/1.txt", "")
    _, boxes, names = yard(2)
    save(root / "labels/2.txt", box_lines(boxes + 500 * np.eye(7)[0], names))
    options = ["train_dataset.split=all", "val_dataset.split=all", "epochs=1", "batch_size=1"]
    options += [
        "log_interval=1",
        "val_interval=3",
        "workers=0",
        "train_dataset.pipeline.PasteObjects=None",
    ]
    config = yards[0] / "work_dirs/data/config.py"
    assert command("train", config, "--data-root", root, "--cfg-options", *options) == 0
    *steps, scored = map(
        json.loads, (tmp_path / "work_dirs/config/scalars.jsonl").read_text().splitlines()
    )
    assert len(steps) == 3 and all(0 < step["train"]["loss"] < 1e4 for step in steps)
    assert "traffic cone/3d_AP" in scored["val"]

    settings = load_config("work_dirs/config/config.py")
    samples = list(build_section("val_dataset", settings.val_dataset))
    truths = [{**sample, "scores": np.ones(len(sample["boxes"]))} for sample in samples]
    for predictions, score in ((truths, 100), ([truths[0], truths[0], truths[2]], 100 * 2 / 3)):
        metric = build_section("metric", settings.metric)
        metric.process(samples, predictions)
        assert list(metric.evaluate(3).values()) == pytest.approx([score] * 6)
