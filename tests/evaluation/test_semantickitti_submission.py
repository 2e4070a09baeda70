import numpy as np
import pytest
from toy_checkpoints import cloud, save_lively
from toy_configs import segmentor

from mmsparse import load_model
from mmsparse.__main__ import main
from mmsparse.datasets import SemanticKittiDataset
from mmsparse.evaluation import SegmentationMetric

CLASSES = ["road", "other-vehicle", "car"]


@pytest.fixture
def root(tmp_path):
    points = cloud(400)
    points[7, 0] = np.nan
    for sequence in ("08", "11"):
        (tmp_path / f"sequences/{sequence}/velodyne").mkdir(parents=True)
        points.tofile(tmp_path / f"sequences/{sequence}/velodyne/000003.bin")
    (tmp_path / "sequences/08/labels").mkdir()
    np.full(400, 40, "<u4").tofile(tmp_path / "sequences/08/labels/000003.label")
    return tmp_path


def test_the_test_split_gives_a_raw_id_for_each_row(root, capsys):
    data = dict(type="SemanticKittiDataset", data_root=str(root), classes="${classes}", split="val")
    path = save_lively(segmentor(classes=CLASSES, val_dataset=data), root / "model.pth")
    command = ["test", str(path), "--cfg-options", "val_dataset.split=test"]
    command.append("val_dataset.sequences=[11]")
    assert main(command) != 0 and "set metric.result_dir" in capsys.readouterr().err
    assert main([*command, f"metric.result_dir={root}/out"]) == 0
    ids = np.fromfile(root / "out/sequences/11/predictions/000003.label", "<u4")
    points = np.fromfile(root / "sequences/11/velodyne/000003.bin", "f4").reshape(-1, 4)
    assert (
        ids.tolist() == np.take([40, 20, 10, 0], load_model(path).predict(points).labels).tolist()
    )
    assert ids[7] == 0 and len(set(ids)) > 2


def test_a_labelled_split_is_scored_too_and_other_points_are_refused(root):
    sample = SemanticKittiDataset(root, "val", CLASSES)[0]
    metric, roads = SegmentationMetric(CLASSES, result_dir=root), {"labels": np.zeros(399, int)}
    metric.process([sample], [roads])
    assert metric.compute_metrics(metric.results)["mIoU"] == 100
    assert (root / "sequences/08/predictions/000003.label").stat().st_size == 1600
    with pytest.raises(ValueError, match="pipeline has changed the points"):
        metric.process([sample | {"points": sample["points"][::-1]}], [roads])
    with pytest.raises(ValueError, match="not from a SemanticKittiDataset"):
        metric.process([sample | {"meta": {}}], [roads])
