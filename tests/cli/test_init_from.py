import re

import pytest
import torch
from own_folders import detection_folder, save_csv, tile
from toy_configs import DEMO, centerpoint, detector, pointpillars, segmentor, voxel_rcnn

from mmsparse.__main__ import main
from mmsparse.checkpoints.files import save_checkpoint
from mmsparse.engine import load_config
from mmsparse.models import build_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
INIT = ["init", "data", "-o", "data.py", "--from"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmsparse.visualization.draw_cloud", lambda *args, **kwargs: None)


def save(config, path):
    state = build_model(config.model).state_dict()
    save_checkpoint(path, {"config": config.source, "state_dict": state})
    return state


def written():
    return load_config("data.py", {"device": "cpu"})


def segmentation_folder(root):
    xyz, labels = tile()
    save_csv(root / "tile.csv", xyz, label=[{2: "ground", 5: "tree"}[one] for one in labels])


def two_tasks():
    radii = {"Car": 4, "Pedestrian": 1, "Cyclist": 1}
    return centerpoint(
        dict(tasks=[["Car"], ["Pedestrian", "Cyclist"]], nms_radii=radii, velocity=True)
    )


@pytest.mark.parametrize("make", [detector, pointpillars, centerpoint, two_tasks, voxel_rcnn])
def test_a_detector_keeps_its_architecture_and_takes_the_folders_classes(tmp_path, make, capsys):
    detection_folder(tmp_path / "data")
    source = make()
    state = save(source, tmp_path / "old.pth")
    assert main([*INIT, "old.pth"]) == 0
    assert re.search(r"Loaded \d+ of \d+ tensors", capsys.readouterr().out)
    config = written()
    model, old = config.model, source.model
    assert config.resolved()["load_from"] == str(tmp_path / "old.pth")
    assert model["classes"] == ["Forklift", "traffic cone"]
    assert all(model[part] == old[part] for part in ("middle_encoder", "backbone", "neck"))
    sides = 2 if make is pointpillars else 3
    assert model["voxel_size"][:sides] == old["voxel_size"][:sides]
    assert 7.8 <= model["point_range"][3] < 11 and model["point_range"][5] >= 1
    if make is detector:
        assert model["bbox_head"]["anchors"]["Forklift"]["size"] == [2.4, 1.2, 2]
    if make is voxel_rcnn:
        assert model["roi_head"]["proposals"] == model["roi_head"]["max_boxes"] >= 100
    key = "backbone.blocks.1.0.weight"
    assert build_model(model).state_dict()[key].shape == state[key].shape


def test_a_segmentor_loses_what_went_by_its_old_data(tmp_path, capsys):
    segmentation_folder(tmp_path / "data")
    losses = [dict(type="CrossEntropyLoss", class_weights={"Car": 5}), dict(type="LovaszLoss")]
    source = segmentor(
        model__decode_head=dict(type="LinearHead", losses=losses),
        model__backbone__init_cfg=dict(type="Pretrained", checkpoint="gone.pth"),
    )
    save(source, tmp_path / "old.pth")
    assert main([*INIT, "old.pth"]) == 0
    assert "Classes: ground (matched); tree (new" in capsys.readouterr().out
    model = written().model
    assert model["voxel_size"] == [0.3] * 3 and model["in_channels"] == 3
    assert model["decode_head"]["losses"] == [
        {"type": "CrossEntropyLoss", "favour_rare": 0.25},
        {"type": "LovaszLoss"},
    ]
    assert model["backbone"] == segmentor().model["backbone"]


def test_a_checkpoints_text_stays_text(tmp_path):
    segmentation_folder(tmp_path / "data")
    text = '"""\'\n{{fileDirname}} {{$HOME}} {{_base_.x}}\\'
    head = dict(type="LinearHead", losses=[dict(type="DiceLoss", loss_name="$${classes}")])
    head["losses"].append(dict(type="LovaszLoss", loss_name=text, loss_weight=1 / 3))
    source, path = segmentor(model__decode_head=head), tmp_path / 'it\'s "{{a}}".pth'
    save(source, path)
    assert main([*INIT, path.name]) == 0
    assert written().model["decode_head"] == source.model["decode_head"]
    assert written().resolved()["load_from"] == str(path)


def test_mmdetection3ds_weights_find_their_shipped_config(tmp_path, monkeypatch, capsys):
    shipped = {"demo": DEMO, "pillars": DEMO.parents[1] / "pointpillars/pointpillars_kitti.py"}
    monkeypatch.setattr("mmsparse.autoconfig.start.shipped_configs", lambda: shipped)
    detection_folder(tmp_path / "data")
    state = build_model(load_config(DEMO).model).state_dict()
    torch.save({"meta": {"cfg": "voxel_size = [0.2, 0.2, 0.1]"}, "state_dict": state}, "old.pth")
    assert main([*INIT, "old.pth"]) == 0
    assert "fit the model of demo" in capsys.readouterr().out
    assert written().model["voxel_size"] == [0.2, 0.2, 0.1]

    torch.save(build_model(centerpoint().model).state_dict(), "other.pth")
    assert main([*INIT, "other.pth"]) == 1 and "fit no shipped one" in capsys.readouterr().err


def test_checkpoints_that_are_refused_write_nothing(tmp_path, capsys):
    detection_folder(tmp_path / "data")
    state = save(segmentor(), tmp_path / "points.pth")
    save_checkpoint(
        tmp_path / "own.pth", {"config": {"model": {"type": "a.B"}}, "state_dict": state}
    )
    for name, message in [
        ("points.pth", "is for segmentation, and the labels"),
        ("own.pth", "not registered with mmsparse"),
        ("absent.pth", "no such checkpoint"),
    ]:
        assert main([*INIT, name]) == 1 and message in capsys.readouterr().err
    assert not (tmp_path / "data.py").exists()
