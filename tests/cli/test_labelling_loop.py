"""From `predict` into a labelling tool and back to `init`, with stand-in predictions."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from own_folders import box_lines, save, yard
from toy_checkpoints import save_lively
from toy_configs import pointpillars, segmentor

from mmsparse.__main__ import main
from mmsparse.cli.options import LABELLING_TOOLS
from mmsparse.config.schema import build_section
from mmsparse.datasets.folder.layout import find_layout
from mmsparse.engine import load_config
from mmsparse.inference import Prediction, Predictor, load_model
from mmsparse.io import read_boxes, read_point_labels
from mmsparse.io.labelling import TOOLS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SCORES = {"0": 0.9, "=1": 0.5, "deep/2": 0.99, "3": 0.7}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return [
        save_lively(make(), folder / f"{make.__name__}.pth") for make in (pointpillars, segmentor)
    ]


@pytest.fixture(autouse=True)
def clouds(tmp_path, monkeypatch):
    """The model finds each cloud's true boxes, with the cloud's own score."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmsparse.visualization.draw_cloud", lambda *args, **kwargs: None)
    for seed, name in enumerate(SCORES):
        points = yard(seed)[0]
        points[0, 3] = seed
        save(tmp_path / f"new/{name}.npy", points)

    def one(model, cloud):
        seed = int(cloud.fields["intensity"][0])
        score = list(SCORES.values())[seed]
        if model.task == "detection":
            return Prediction(model.classes, np.zeros(4, int), yard(seed)[1], np.full(4, score))
        labels, values = (cloud.xyz[:, 2] > -0.9).astype(int), np.arange(len(model.classes))
        confidence = np.full(len(cloud), score)
        return Prediction(model.classes, labels, class_values=values, confidence=confidence)

    monkeypatch.setattr(
        Predictor, "predict", lambda m, clouds, *_, **__: [one(m, c) for c in clouds]
    )


def predict(model, *words):
    return main(["predict", "--pictures=0", str(model), *words])


def ranking(folder="predictions"):
    rows = csv.DictReader(Path(folder, "ranking.csv").read_text().splitlines())
    return [(row["cloud"], float(row["unsure"])) for row in rows]


def training_clouds():
    config = load_config("predictions.py").resolved()
    return build_section("val_dataset", config["val_dataset"] | {"split": "all"})


def test_the_command_offers_every_tool():
    assert list(LABELLING_TOOLS) == list(TOOLS)


@pytest.mark.parametrize("tool", LABELLING_TOOLS)
def test_prelabels_train_once_they_are_reviewed(models, tool, capsys):
    assert predict(models[0], "new", "--format", tool) == 0
    assert main(["init", "predictions"]) == 1 and "unedited pre-labels" in capsys.readouterr().err
    save(Path("predictions/reviewed.txt"), "deep_2\n0\n")
    assert main(["init", "predictions"]) == 0
    dataset = training_clouds()
    assert [Path(name).name for name in dataset.ids] == ["0.pcd", "deep_2.pcd"]
    np.testing.assert_allclose(dataset[1]["boxes"], yard(2)[1], atol=1e-6)


@pytest.mark.parametrize("tool", LABELLING_TOOLS)
def test_tracks_keep_their_ids_in_the_tools_files(models, tool):
    for index in range(4):
        save(Path(f"drive/{index}.npy"), np.load("new/0.npy"))
    assert predict(models[0], "drive", "--track", "--format", tool) == 0
    save(Path("predictions/reviewed.txt"), "*")
    frames = find_layout("predictions").frames[-2:]
    ids = [sorted(read_boxes(*frame.boxes, cloud=frame.cloud).ids) for frame in frames]
    assert ids[0] == ids[1] and len(set(ids[0])) == 4 and min(ids[0]) >= 0


def test_show_finds_one_clouds_boxes_in_its_episode(models, capsys):
    for index in range(3):
        save(Path(f"drive/{index}.npy"), np.load("new/0.npy"))
    assert predict(models[0], "drive", "--track", "--format=supervisely") == 0
    assert main(["show", "predictions/ds0/pointcloud/2.pcd", "-o", "view.html"]) == 0
    assert "4 boxes of " in capsys.readouterr().out


def test_a_tools_folder_is_prelabelled_in_place_around_the_users_labels(models, capsys):
    assert predict(models[0], "new", "--format=sustech", "-o", "site") == 0
    corrected = Path("site/label/=1.json")
    corrected.write_text(json.dumps(json.loads(corrected.read_text())[:3]))
    assert predict(models[0], "site", "--format=sustech", "-o", "site", "--min-score=0.8") == 0
    assert "Your own labels of 1 of the clouds are kept" in capsys.readouterr().out
    assert [len(read_boxes(f"site/label/{name}.json")) for name in ("0", "=1", "3")] == [4, 3, 0]
    assert [Path(name).stem for name, _ in ranking("site")] == ["3", "0", "deep_2"]


def test_new_tracks_and_the_ranking_leave_the_users_frames_alone(models):
    for index in range(3):
        save(Path(f"drive/{index}.npy"), np.load("new/0.npy"))
    command = models[0], "drive", "--track", "--format=sustech", "-o", "site"
    assert predict(*command) == 0
    corrected = Path("site/label/0.json")
    first, second, *_ = json.loads(corrected.read_text())
    corrected.write_text(json.dumps([first | {"obj_id": "2"}, second | {"obj_id": "red van"}]))
    assert predict(*command) == 0
    assert sorted(read_boxes("site/label/2.json").ids) == [3, 4, 5, 6]
    assert [Path(name).stem for name, _ in ranking("site")] == ["1", "2"]
    assert find_layout("site").left_out[Path("site/ranking.csv").absolute()] == "notes"


def test_a_review_neither_loses_its_labels_nor_accepts_later_ones(models, capsys):
    assert predict(models[0], "new", "--format=sustech", "-o", "site") == 0
    save(Path("site/label/reviewed.txt"), "3\n")
    assert predict(models[0], "site", "--format=sustech", "-o", "site", "--min-score=1") == 0
    assert [len(read_boxes(f"site/label/{name}.json")) for name in ("0", "3")] == [0, 4]
    assert [frame.name for frame in find_layout("site").frames if frame.boxes] == ["lidar/3.pcd"]
    save(Path("site/reviewed.txt"), "*")
    assert predict(models[0], "new", "--format=cvat", "-o", "site/round2") == 1
    assert "would accept the new pre-labels" in capsys.readouterr().err
    assert not list(Path("site/round2").rglob("*.pcd*"))


def test_point_labels_go_to_labelcloud_and_back(models, capsys):
    assert predict(models[1], "new", "--format=cvat") == 1
    assert predict(models[1], "new", "--format=labelcloud") == 0
    path = Path("predictions/labels/segmentation/3.bin")
    labels = read_point_labels(path)
    np.testing.assert_equal(labels, yard(3)[0][:, 2] > -0.9)
    assert main(["init", "predictions"]) == 1 and "unedited pre-labels" in capsys.readouterr().err

    labels[0] = 1
    path.write_bytes(labels.astype(np.int8).tobytes())
    save(Path("predictions/labels/3.json"), '{"objects": []}')  # as the tool saves one too
    assert main(["init", "predictions"]) == 0
    dataset = training_clouds()
    assert set(dataset.classes) == set(load_model(models[1]).classes[:2])
    assert all(name.startswith("pointclouds/3.pcd") for name in dataset.ids)


def test_unlabelled_clouds_are_ranked_also_over_a_resumed_job(models):
    save(Path("new/3.txt"), box_lines(*yard(3)[1:]))
    expected = [("./new/=1.npy", 2.0), ("./new/0.npy", 0.4), ("./new/deep/2.npy", 0.04)]
    assert predict(models[0], "new") == 0 and ranking() == expected
    for name in ("ranking.csv", "0.json"):
        Path("predictions", name).unlink()
    save(Path("new/damaged.npy"), "")
    assert predict(models[0], "new") == 1 and ranking() == expected


def test_a_segmentors_clouds_are_ranked_by_their_share_of_doubt(models):
    assert predict(models[1], "new") == 0
    assert [unsure for _, unsure in ranking()] == [0.5, 0.3, 0.1, 0.01]
