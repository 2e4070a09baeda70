import json
import sys

import numpy as np
import pytest
from nuscenes_files import require_devkit, write_nuscenes
from project_files import ROOT

from mmsparse.__main__ import main
from mmsparse.datasets import NuScenesDataset
from mmsparse.evaluation import NuScenesMetric, nuscenes_devkit

TOY = [
    "version=v1.0-mini",
    "point_range=[-12.8,-12.8,-5,12.8,12.8,3]",
    "voxel_size=[0.4,0.4,0.4]",
    *(f"model.{part}.channels=[16,16]" for part in ("backbone", "neck")),
    "model.middle_encoder.channels=[16,16,16,16]",
    "model.bbox_head.channels=8",
    "batch_size=2",
    "device=cpu",
]


@pytest.fixture
def dataset(tmp_path):
    return NuScenesDataset(write_nuscenes(tmp_path, tilt=0.002), "val", version="v1.0-mini")


def truth(sample, shift=0):
    return {
        "boxes": sample["boxes"] + [shift, 0, 0, 0, 0, 0, 0],
        "labels": sample["labels"],
        "scores": 0.5 + sample["boxes"][:, 0] / 100,
        "velocities": np.nan_to_num(sample["velocities"]),
    }


def scores_of(dataset, predict, **options):
    metric, samples = NuScenesMetric(dataset.classes, **options), list(dataset)
    metric.process(samples, list(map(predict, samples)))
    return metric.evaluate(len(samples))


def train(root, *options):
    config = ROOT / "configs/centerpoint/centerpoint_nuscenes.py"
    folders = ["--data-root", str(root), "--work-dir", str(root / "run")]
    return main(["train", str(config), *folders, "--max-steps=2", "--cfg-options", *TOY, *options])


def test_labels_moved_by_a_known_distance_score_as_they_must(dataset):
    require_devkit()
    scores = scores_of(dataset, lambda sample: truth(sample, shift=0.7))
    assert scores["mAP"] == pytest.approx(75)  # they match within 1, 2 and 4 m, but not 0.5
    errors = [scores[key] for key in ("mATE", "mASE", "mAOE", "mAVE")]
    assert errors == pytest.approx([0.7, 0, 0, 0], abs=1e-3)
    assert "traffic_cone/AOE" not in scores and 60 < scores["NDS"] < 80


def test_no_boxes_at_all_score_zero(dataset):
    require_devkit()
    scores = scores_of(dataset, lambda _: {"boxes": [], "labels": [], "scores": []})
    assert scores["mAP"] == scores["NDS"] == 0


def test_the_results_file_gives_back_the_tables_boxes(dataset, tmp_path):
    assert scores_of(dataset, truth, result_dir=tmp_path, score=False) == {}
    results = json.loads((tmp_path / "results_nusc.json").read_text())["results"]
    notes = json.loads((tmp_path / "v1.0-mini/sample_annotation.json").read_text())
    assert list(results) == dataset.ids and all(results.values())
    for box in (box for boxes in results.values() for box in boxes):
        (note,) = (
            note
            for note in notes
            if note["sample_token"] == box["sample_token"]
            and np.allclose(note["translation"], box["translation"], 0, 1e-4)
        )
        assert box["size"] == note["size"]
        assert abs(np.dot(box["rotation"], note["rotation"])) == pytest.approx(1)
        if box["detection_name"] == "car":
            moving = np.hypot(*box["velocity"]) > 0.2
            assert box["attribute_name"] == ("vehicle.moving" if moving else "vehicle.parked")


def test_only_a_samples_best_500_boxes_are_written(dataset, tmp_path):
    many = {"boxes": np.ones((600, 7)), "labels": [0] * 600, "scores": np.arange(600)}
    scores_of(dataset, lambda _: many, result_dir=tmp_path, score=False)
    boxes = json.loads((tmp_path / "results_nusc.json").read_text())["results"][dataset.ids[0]]
    assert [box["detection_score"] for box in boxes] == list(range(599, 99, -1))


def test_without_the_devkit_training_does_not_start(dataset, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(nuscenes_devkit, "_EVALUATOR", "nuscenes_is_absent")
    monkeypatch.setenv("MMSPARSE_NUSCENES_PYTHON", sys.executable)
    assert train(tmp_path) == 1
    assert "pip install nuscenes-devkit" in capsys.readouterr().err
    assert not list(tmp_path.glob("run/*.pth"))
    assert train(tmp_path, "metric.score=False", f"metric.result_dir={tmp_path}") == 0
    assert (tmp_path / "results_nusc.json").exists()
    monkeypatch.setenv("MMSPARSE_NUSCENES_PYTHON", str(tmp_path / "python"))
    with pytest.raises(FileNotFoundError, match="not a program"):
        NuScenesMetric(["car"])


def test_the_stock_config_trains_and_is_scored(dataset, tmp_path):
    require_devkit()
    assert train(tmp_path) == 0
    records = list(map(json.loads, (tmp_path / "run/scalars.jsonl").read_text().splitlines()))
    assert records[0]["train"]["velocity"] > 0 and 0 <= records[-1]["val"]["NDS"] < 50
