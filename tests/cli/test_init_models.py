"""`init --model` and `--size`."""

import numpy as np
import pytest
from own_folders import detection_folder, save_csv, tile

from mmsparse.__main__ import main
from mmsparse.autoconfig.architectures import DETECTORS, SEGMENTORS
from mmsparse.checkpoints.files import save_checkpoint
from mmsparse.config.schema import build_section
from mmsparse.engine import load_config
from mmsparse.models import Batch

MARKS = {
    "second": "AnchorHead",
    "pointpillars": "PillarEncoder",
    "centerpoint": "'CenterHead",
    "voxelnext": "SparseCenterHead",
    "transfusion": "TransFusionHead",
    "voxel_rcnn": "VoxelPooling",
    "pv_rcnn": "KeypointPooling",
    "minkunet": "MinkUNet",
    "point_transformer_v3": "PointTransformerV3",
}


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmsparse.visualization.draw_cloud", lambda *args, **kwargs: None)
    detection_folder(tmp_path / "boxes", 3)
    for seed in range(3):
        xyz, labels = tile(seed, 10, 500)
        save_csv(tmp_path / f"points/{seed}.csv", xyz, label=labels)


def init(folder, *options):
    assert main(["init", folder, "-o", "own.py", *options]) == 0
    config = load_config("own.py")
    return config, build_section("model", config.model)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", DETECTORS + SEGMENTORS)
def test_each_model_has_two_sizes_and_runs(name):
    folder = "boxes" if name in DETECTORS else "points"
    (config, small), (large, base) = (
        init(folder, "--model", name, *size) for size in ([], ["--size", "base"])
    )
    assert MARKS[name] in str(config.model) and MARKS[name] in str(large.model)
    few, many = (sum(one.numel() for one in model.parameters()) for model in (small, base))
    assert many > 5 * few
    if name in DETECTORS:
        assert small.point_range == pytest.approx(base.point_range)
    batch = Batch.pack([build_section("train_dataset", config.train_dataset)[0]])
    assert all(term.isfinite() for term in small.loss(small.prepare(batch)).values())
    assert len(small.eval().predict(small.prepare(batch))) == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_transfusion_checkpoint_is_fitted_to_the_folder():
    config, _ = init("boxes", "--model", "TransFusion")
    head = {"model.bbox_head.velocity": True, "model.bbox_head.crowded": ["tram", "forklift"]}
    config = load_config(config.source, {"classes": ["tram", "forklift"], **head})
    weights = build_section("model", config.model).state_dict()
    save_checkpoint("old.pth", {"config": config.source, "state_dict": weights})
    head = init("boxes", "--from", "old.pth")[1].bbox_head
    assert not head.velocity and np.compress(head.crowded, head.classes).tolist() == ["Forklift"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "minkunet", "--task", "detection"], "minkunet is for segmentation"),
        (["--size", "base", "--from", "old.pth"], "no --model or --size"),
    ],
)
def test_options_that_contradict_are_refused(capsys, options, message):
    assert main(["init", "boxes", *options]) != 0 and message in capsys.readouterr().err
