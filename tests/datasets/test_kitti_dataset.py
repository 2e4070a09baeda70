import shutil
import struct

import numpy as np
import pytest
from disk import write
from lidar_files import DONT_CARE, box_at, inside, label_line, write_kitti

from mmsparse.datasets import KittiDataset
from mmsparse.io import read_scan
from mmsparse.registry import DATASETS

CAR, WALKER = box_at(20, 3, 0.4), box_at(10, -2, -2.0)
FRAME = [("Car", CAR, 30), ("Van", box_at(30, -5), 20), ("Pedestrian", WALKER, 10)]


def png(width, height):
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height)


def test_a_sample(tmp_path):
    write_kitti(tmp_path, [FRAME])
    with open(tmp_path / "training/label_2/000000.txt", "a") as labels:
        labels.write(DONT_CARE)
    config = dict(data_root=tmp_path, split="train", classes=["pedestrian", "Car"])
    (sample,) = DATASETS.build(dict(type="KittiDataset", **config))
    assert sample["id"] == "000000"
    assert sample["labels"].tolist() == [1, 0]
    np.testing.assert_allclose(sample["boxes"], [CAR, WALKER], atol=1e-5)
    assert [sample[key].dtype for key in ("points", "boxes", "labels")] == ["f4", "f4", "i8"]
    assert len(sample["meta"]["objects"]) == 4  # the metric needs the Van and the DontCare


def test_full_scans_are_cropped_to_the_image(tmp_path):
    dataset = KittiDataset(write_kitti(tmp_path, [[]], scans="velodyne"), "train")

    def leftward_range():
        points = dataset[0]["points"]
        slopes = points[:, 1] / (points[:, 0] - 0.25)
        return slopes.min(), slopes.max()

    assert leftward_range() == pytest.approx((-621 / 700.5, 621 / 700.5), abs=0.02)
    write(tmp_path / "training/image_2/000000.png", png(800, 375))
    assert leftward_range() == pytest.approx((-179 / 700.5, 621 / 700.5), abs=0.02)


def test_check_names_every_bad_file(tmp_path):
    folder = write_kitti(tmp_path, [FRAME] * 3) / "training"
    dataset = KittiDataset(tmp_path, "train")
    dataset.check()
    (folder / "velodyne_reduced/000000.bin").unlink()
    (folder / "calib/000000.txt").unlink()
    write(folder / "velodyne_reduced/000001.bin", bytes(100))
    write(folder / "image_2/000001.png", png(1, 1)[:20])
    write(folder / "label_2/000002.txt", "\nCar 0 0")
    with pytest.raises(ValueError, match="5 files") as error:
        dataset.check()
    for part in (
        "velodyne_reduced/000000.bin: missing",
        "calib/000000.txt: missing",
        "000001.bin: truncated",
        "000001.png: truncated",
        "000002.txt, line 2",
    ):
        assert part in str(error.value)


def test_check_shortens_a_long_list(tmp_path):
    shutil.rmtree(write_kitti(tmp_path, [[]] * 13) / "training/calib")
    with pytest.raises(ValueError, match=r"000009.txt: missing\n  and 3 more"):
        KittiDataset(tmp_path, "train").check()


def test_check_warns_of_misspelt_names(tmp_path):
    write_kitti(tmp_path, [[("Forklift", CAR, 5)]])
    with pytest.warns(UserWarning, match=r"unknown type: 'Forklift' \(.*000000.txt\)"):
        KittiDataset(tmp_path, "train").check()
    with pytest.warns(UserWarning, match="has the class Cars;"):
        KittiDataset(tmp_path, "train", ["Cars", "forklift", "Tram"]).check()


def test_ids_with_and_without_leading_zeros(tmp_path):
    folder = write_kitti(tmp_path, [[], []]) / "training"
    for path in list(folder.glob("*/000000.*")):
        path.rename(path.with_stem("0"))
    write(tmp_path / "ImageSets/mine.txt", "1\n0\n")
    assert [sample["id"] for sample in KittiDataset(tmp_path, "mine")] == ["000001", "0"]


def test_splits_without_image_sets(tmp_path):
    shutil.rmtree(write_kitti(tmp_path, [[]] * 10) / "ImageSets")
    (tmp_path / "training/velodyne_reduced/000003.bin").unlink()
    write(tmp_path / "training/calib/._000003.txt", "left by macOS")
    with pytest.warns(UserWarning, match="last fifth"):
        train, val = KittiDataset(tmp_path, "train"), KittiDataset(tmp_path, "val")
    assert val.ids == ["000008", "000009"]
    assert train.ids + val.ids == KittiDataset(tmp_path, "trainval").ids
    with pytest.raises(ValueError, match=r"000003\.bin: missing"):
        train.check()


def test_the_test_split_has_no_labels(tmp_path):
    (write_kitti(tmp_path, [FRAME]) / "training").rename(tmp_path / "testing")
    shutil.rmtree(tmp_path / "testing/label_2")
    write(tmp_path / "ImageSets/test.txt", "000000")
    dataset = KittiDataset(tmp_path, "test", pipeline=[dict(type="RandomFlip")])
    dataset.check()
    assert set(dataset[0]) == {"id", "points", "meta"}


def test_wrong_arguments(tmp_path):
    write_kitti(tmp_path, [[]])
    with pytest.raises(FileNotFoundError, match="nowhere: no such folder"):
        KittiDataset(tmp_path / "nowhere", "train")
    with pytest.raises(FileNotFoundError, match="has no training/"):
        KittiDataset(tmp_path / "training", "train")
    with pytest.raises(FileNotFoundError, match=r"val.txt: missing; the splits there are train"):
        KittiDataset(tmp_path, "val")
    with pytest.raises(ValueError, match="list of names"):
        KittiDataset(tmp_path, "train", "Car")
    with pytest.raises(ValueError, match="twice"):
        KittiDataset(tmp_path, "train", ["Car", "car"])


def test_labels_may_carry_a_score(tmp_path):
    write_kitti(tmp_path, [[]])
    write(tmp_path / "training/label_2/000000.txt", label_line("Car", CAR).rstrip() + " 0.5")
    np.testing.assert_allclose(KittiDataset(tmp_path, "train")[0]["boxes"], [CAR], atol=1e-5)


def test_real_frames(shared):
    dataset = KittiDataset(shared("data/kitti"), "train", ["Car", "Pedestrian", "Cyclist"])
    dataset.check()
    samples = list(dataset)
    assert np.bincount(np.concatenate([s["labels"] for s in samples])).tolist() == [342, 44, 40]
    counts = [inside(s["points"], box).sum() for s in samples[::8] for box in s["boxes"]]
    assert np.median(counts) > 50


def test_real_crop_equals_the_reduced_scan(shared):
    folder = shared("data/kitti/training")
    sample = KittiDataset(folder.parent, "val")[0]
    full = read_scan(folder / f"velodyne/{sample['id']}.bin")
    np.testing.assert_array_equal(full[sample["meta"]["camera"].sees(full)], sample["points"])
