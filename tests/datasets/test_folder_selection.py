"""Which files of a folder are used, in which split, and with what meaning."""

import json
import os
import shutil

import numpy as np
import pytest
from own_folders import detection_folder, save, save_csv, yard

from mmsparse.autoconfig.survey import choose_reader
from mmsparse.datasets import FolderDataset
from mmsparse.datasets.folder.layout import find_layout
from mmsparse.io.prediction_record import PREDICTIONS_RECORD, PredictionRecord

pytestmark = pytest.mark.filterwarnings("ignore:not used in")
CLASSES = ["traffic cone", "forklift"]


def ids(root, split):
    return FolderDataset(root, split, CLASSES).ids


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"train.txt": "1\n2\n", "val.txt": "2\n"}, "points/2.npy is in both"),
        ({"ImageSets/Train.TXT": "1\n", "splits/test.csv": "1\n"}, "points/1.npy is in both"),
        ({"val.txt": "1\n", "ImageSets/val.txt": "2\n"}, "list different clouds for val"),
        ({"train.txt": "1\nv7\n"}, "val/v7.npy is both in .* by its path"),
        ({"val.txt": "9\n"}, "lists 9, the name of 0 clouds"),
    ],
)
def test_splits_that_would_leak_are_refused(tmp_path, lists, message):
    detection_folder(tmp_path, 3)
    save(tmp_path / "val/v7.npy", yard(7)[0])
    for name, text in lists.items():
        save(tmp_path / name, text)
    with pytest.raises(ValueError, match=message):
        ids(tmp_path, "train")


def test_a_list_names_the_clouds_of_its_own_folder(tmp_path):
    for day in ("day 1", "day2"):
        detection_folder(tmp_path / day, 2)
    save(tmp_path / "day2/validation.txt", "0\n")
    assert ids(tmp_path, "val") == ["day2/points/0.npy"] and len(ids(tmp_path, "train")) == 3
    save(tmp_path / "test.txt", "Held out\n# by path\n\nday 1/points/1.npy\n")
    assert ids(tmp_path, "test") == ["day 1/points/1.npy"]


def test_the_labels_of_a_missing_cloud_do_not_go_to_a_namesake(tmp_path):
    for day in ("day1", "day2"):
        detection_folder(tmp_path / day, 2)
    (tmp_path / "day1/points/1.npy").unlink()
    (tmp_path / "day2/labels/1.txt").unlink()
    assert ids(tmp_path, "all") == ["day1/points/0.npy", "day2/points/0.npy"]


def test_a_folder_without_clouds_says_what_it_has(tmp_path):
    save(tmp_path / "a.rcs", "")
    with pytest.raises(FileNotFoundError, match=r"(?s)holds no point cloud.*rcs is no format"):
        find_layout(tmp_path)


def test_class_lists_must_agree_with_each_other_and_the_config(tmp_path):
    def dataset(classes):
        return FolderDataset(tmp_path, "all", classes, "segmentation", label_field="label")

    for name in "ab":
        save_csv(tmp_path / f"{name}/0.csv", np.eye(4)[:, :3], label=[0, 1, 1, 1])
        save(tmp_path / f"{name}/classes.txt", "ground\ntree\n")
    assert dataset(["Ground", "plants"])[0]["point_labels"].tolist() == [0, 1, 1, 1]
    with pytest.raises(ValueError, match="calls label 0 'ground', but the config takes it for 'tr"):
        dataset(["tree", "ground"])
    save(tmp_path / "b/classes.txt", "tree\nground\n")
    with pytest.raises(ValueError, match=r"a/classes.txt calls label 0 'ground', and .*b/classes"):
        dataset(["ground", "tree"])


def test_labelcloud_is_converted_once_and_by_its_current_settings(tmp_path):
    def box(**settings):
        return FolderDataset(tmp_path, "all", ["crate"], **settings)[0]["boxes"][0]

    save_csv(tmp_path / "a.csv", np.eye(3))
    size = dict(length=3, width=2, height=2)
    crate = dict(name="crate", centroid=dict(x=0, y=0, z=1), dimensions=size, rotations=dict(z=3))
    save(tmp_path / "a.json", json.dumps({"objects": [crate]}))
    for kind, yaw in (("centroid_rel", 3), ("centroid_abs", np.radians(3))):
        save(tmp_path / "_classes.json", json.dumps({"format": kind}))
        for settings in ({}, dict(box_z="centre", yaw_unit="degrees")):
            np.testing.assert_allclose(box(**settings), [0, 0, 0, 3, 2, 2, yaw], atol=1e-6)


@pytest.mark.parametrize("names", [["NX", "NY", "NZ"], ["u", "v", "w"]])
def test_normals_turn_with_their_points(tmp_path, names):
    xyz = np.random.default_rng(0).normal(size=(20, 3))
    xyz /= np.linalg.norm(xyz, axis=1, keepdims=True)  # a sphere's normals are its points
    save_csv(tmp_path / "a.csv", xyz, label=[0] * 20, **dict(zip(names, xyz.T, strict=True)))
    settings = dict(task="segmentation", label_field="label")
    settings |= dict(vectors=[names] * (names[0] == "u"))
    pipeline = [dict(type="RandomFlip", x=1, y=1), dict(type="RandomRotate", angle_range=[1, 2])]
    fields = dict.fromkeys(names, 1)
    points = FolderDataset(tmp_path, "all", ["a"], fields=fields, pipeline=pipeline, **settings)[0]
    np.testing.assert_allclose(points["points"][:, 3:], points["points"][:, :3], atol=1e-6)
    with pytest.raises(ValueError, match="are a direction"):
        FolderDataset(tmp_path, "all", ["a"], fields=dict.fromkeys(names[::-1], 1), **settings)


def test_a_label_that_neither_a_bare_list_nor_the_config_names(tmp_path):
    def labels(*classes):
        return FolderDataset(tmp_path, "all", classes, "segmentation", label_field="label")[0]

    save_csv(tmp_path / "a.csv", np.eye(3), label=[1, 2, 255])
    save(tmp_path / "classes.txt", "ground\ntree\n")
    with pytest.raises(ValueError, match=r"label 2 is past the end of .*classes\.txt"):
        labels("ground", "tree")
    assert labels("ground", "tree", "pole")["point_labels"].tolist() == [1, 2, -1]


def test_usual_names_of_splits_are_understood(tmp_path):
    for name in ("train_set", "Eval-Data", "testset"):
        detection_folder(tmp_path / "a" / name, 1)
    found = [ids(tmp_path / "a", split) for split in ("train", "val", "test")]
    assert found == [[f"{name}/points/0.npy"] for name in ("train_set", "Eval-Data", "testset")]
    root = detection_folder(tmp_path / "b", 3)
    (tmp_path / "link").symlink_to(root)
    save(root / "splits/val_list.txt", f"{root}/points/0.npy\n{tmp_path}/link/points/1.npy\n")
    assert ids(root, "val") == ["points/0.npy", "points/1.npy"]
    assert ids(root, "train") == ["points/2.npy"]


@pytest.mark.parametrize(
    ("name", "text"),
    [("fold1_val.txt", "0\n"), ("splits.json", '{"val": ["0.npy"]}'), ("split.csv", "0,val\n")],
)
def test_a_list_that_is_not_understood_stops_training(tmp_path, name, text):
    save(detection_folder(tmp_path, 2) / name, text)
    with pytest.raises(ValueError, match="seems to list the clouds of a split"):
        ids(tmp_path, "train")


@pytest.mark.parametrize(
    ("names", "unclear"),
    [
        (["harbour/a", "test track/b"], True),
        (["train_test/a_train", "train_test/a_val"], True),
        (["harbour", "test_scan"], False),
        (["test1/a", "test2/b"], False),
        (["contest/a", "train station/b"], False),
    ],
)
def test_a_path_that_may_mean_a_split_must_be_listed(tmp_path, names, unclear):
    for name in names:
        save(tmp_path / f"{name}.npy", np.eye(3))
        save(tmp_path / f"{name}.txt", "")
    if unclear:
        with pytest.raises(ValueError, match="may be meant for the"):
            ids(tmp_path, "train")
        save(tmp_path / "val.txt", names[1])
    assert [ids(tmp_path, "train"), ids(tmp_path, "val")] == [[f"{name}.npy"] for name in names]


@pytest.mark.parametrize("with_digests", [True, False])
def test_predictions_are_known_under_other_names(tmp_path, with_digests):
    def labelled(root=tmp_path):
        return [frame.name for frame in find_layout(root).frames if frame.point_labels]

    for name in "abc":
        save(tmp_path / f"out/site/{name}.npy", np.ones((50, 3)))
    made = save(tmp_path / "out/site/x.labels", "1\n" * 50)
    PredictionRecord(tmp_path / "out").add(tmp_path / "x.npy", made)
    entry = json.loads((record := tmp_path / "out" / PREDICTIONS_RECORD).read_text())
    if with_digests:
        shutil.copy(made, made.with_name("b.labels"))
    else:
        del entry["sha256"]
        record.write_text(json.dumps(entry))
    os.utime(save(made.with_name("c.labels"), "1\n" * 50), (0, 0))  # true, and there first
    renamed = made.rename(made.with_name("a.labels"))
    assert labelled() == ["out/site/c.npy"] and labelled(made.parent) == ["c.npy"]
    os.utime(save(renamed, "2\n" * 50), ns=(0, entry["time"] + 10**9))
    assert labelled(made.parent) == ["a.npy", "c.npy"]


def test_init_leaves_semantickitti_to_its_own_dataset(tmp_path):
    def task(labels):
        np.array(labels, "<u4").tofile(save(tmp_path / "sequences/00/labels/0.label", ""))
        return choose_reader(find_layout(tmp_path), None, None, 4).task

    np.ones((3, 4), "<f4").tofile(save(tmp_path / "sequences/00/velodyne/0.bin", ""))
    assert task([0, 1, 2]) == "segmentation"
    with pytest.raises(ValueError, match="minkunet34_semantickitti"):
        task([0, 10 + (7 << 16), 40])
    save(tmp_path / "classes.txt", "0 floor\n10 wall\n40 roof\n")
    assert task([0, 10, 40]) == "segmentation"
