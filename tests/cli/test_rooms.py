"""Pointcept's scenes and E57 scans, from `init` to `predict`."""

from pathlib import Path

import numpy as np
import pytest
from e57_files import cartesian, write_e57
from own_folders import save

from mmsparse.__main__ import main
from mmsparse.config.schema import build_section
from mmsparse.datasets import FolderDataset
from mmsparse.datasets.encoding import Encoding
from mmsparse.engine import load_config
from mmsparse.io import read_points, write_point_labels

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def room(seed):
    """A floor (0) and a wall (1) that faces x, with some points unlabelled."""
    rng = np.random.default_rng(seed)
    coord, wall = rng.uniform(0, 3, (1500, 3)).astype(np.float32), np.arange(1500) % 2
    coord[wall == 1, 0], coord[wall == 0, 2] = 0, 0
    segment = np.where(np.arange(1500) < 100, -1, wall).astype(np.int16)[:, None]
    color = rng.integers(0, 256, (1500, 3), np.uint8)
    normal = np.eye(3, dtype=np.float32)[2 - 2 * wall]
    return {"coord": coord, "color": color, "normal": normal, "segment": segment, "instance": wall}


def save_scene(folder, arrays):
    for name, array in arrays.items():
        save(Path(folder, f"{name}.npy"), array)


@pytest.fixture(autouse=True)
def rooms(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmsparse.visualization.draw_cloud", lambda *args, **kwargs: None)
    for seed, name in enumerate(["train/a", "train/b", "val/c"]):
        save_scene(f"rooms/{name}", room(seed))
    save(Path("rooms/classes.txt"), "floor\nwall\n")


def test_init_takes_the_split_the_colours_and_normals_that_turn_with_their_points(recwarn):
    assert main(["init", "rooms"]) == 0
    assert not [one for one in recwarn if "not used" in str(one.message)]
    config = load_config("rooms.py").resolved()
    assert config["classes"] == ["floor", "wall"]
    assert list(config["fields"]) == ["red", "green", "blue", "normal_x", "normal_y", "normal_z"]
    val = build_section("val_dataset", config["val_dataset"])
    assert {name.split()[0] for name in val.ids} == {"val/c/coord.npy"}
    assert sum((sample["point_labels"] == -1).sum() for sample in val) == 100

    sample = build_section("train_dataset", config["train_dataset"]).sample(0, seed=1)
    wall = sample["points"][sample["point_labels"] == 1]
    normal = wall[0, 6:9]
    assert abs(normal[0]) < 0.99 and np.linalg.norm(normal) == pytest.approx(1)
    assert (wall[:, :3] @ normal).std() < 0.03


def test_a_model_of_rooms_labels_scenes_and_e57_scans():
    assert main(["init", "rooms"]) == 0
    assert main(["train", "rooms.py", "--max-steps", "1"]) == 0
    new = room(9)
    scan = cartesian(new["coord"]) | {"cartesianInvalidState": np.arange(1500) // 1490}
    scan |= dict(zip(["colorRed", "colorGreen", "colorBlue"], new["color"].T, strict=True))
    scan |= dict(zip([f"nor:normal{axis}" for axis in "XYZ"], new["normal"].T, strict=True))
    write_e57(Path("rooms/val/scan.e57"), [scan])
    assert main(["predict", "work_dirs/rooms/latest.pth", "rooms/val", "--pictures=0"]) == 0
    for source, result in (("c/coord.npy", "c.ply"), ("scan.e57", "scan.ply")):
        before, after = read_points(f"rooms/val/{source}"), read_points(f"predictions/{result}")
        np.testing.assert_equal(after.xyz, before.xyz)
        assert set(after.fields.pop("segment")) <= {0, 1}
        before.fields.pop("segment", None)
        np.testing.assert_equal(after.fields, before.fields)
    assert len(after) == 1490


def test_a_changed_field_of_a_scene_outdates_the_cache():
    def labels():
        settings = {"task": "segmentation", "label_field": "segment", "block_size": 50}
        return set(FolderDataset("rooms", "val", ["floor", "wall"], **settings)[0]["point_labels"])

    assert labels() == {-1, 0, 1}
    save(Path("rooms/val/c/segment.npy"), np.ones(1500, int))
    assert labels() == {1}


def test_scenes_are_listed_by_their_folders_names():
    save(Path("rooms/train/val.txt"), "b\n")
    dataset = FolderDataset("rooms/train", "val", ["floor"], "segmentation", label_field="segment")
    assert dataset.ids == ["b/coord.npy"]


def test_scannets_two_sets_of_labels_need_a_choice(capsys):
    for path in list(Path("rooms").rglob("segment.npy")):
        save(path.with_name("segment200.npy"), np.load(path))
        path.rename(path.with_name("segment20.npy"))
    assert main(["init", "rooms"]) == 1
    assert "segment20 and segment200 both hold labels" in capsys.readouterr().err


def test_a_field_of_another_length_is_named():
    save(Path("rooms/val/c/color.npy"), np.zeros((7, 3)))
    with pytest.raises(ValueError, match=r"color\.npy: must be \(1500, 3\) numbers"):
        read_points("rooms/val/c/coord.npy")


def test_an_e57_scan_trains_from_a_label_for_every_stored_point():
    scan = cartesian(room(0)["coord"][:4]) | {"cartesianInvalidState": [0, 2, 0, 0]}
    path = write_e57(Path("site/a.e57"), [scan])
    save(Path("site/a.labels"), "1\n0\n0\n1\n")
    dataset = FolderDataset("site", "all", ["floor", "wall"], "segmentation")
    assert dataset[0]["point_labels"].tolist() == [1, 0, 1]
    with pytest.raises(ValueError, match=r"go in a \.ply file"):
        write_point_labels(path, "copy.e57", [1, 0, 1])


def test_a_model_finds_normals_under_their_other_names():
    fields = {"nz": np.array([3.0]), "ny": np.array([2.0]), "nx": np.array([1.0])}
    encoding = Encoding({"normal_x": 1, "normal_y": 1, "normal_z": 1})
    assert encoding.features(fields, 1, "a.ply").tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("truth", ["rooms/val", "rooms/val/c", "rooms/val/c/coord.npy", "scans"])
def test_a_scene_or_a_scan_is_the_truth_for_its_labelled_copy(truth, capsys):
    scene = room(2)
    labels = scene["segment"][:, 0].clip(0)
    save(Path("rooms/val/c/segment.npy"), labels)
    write_e57(Path("scans/c.e57"), [cartesian(scene["coord"]) | {"las:classification": labels}])
    source = "scans/c.e57" if truth == "scans" else "rooms/val/c/coord.npy"
    write_point_labels(source, "c.ply", np.r_[1 - labels[:30], labels[30:]])
    assert main(["show", "c.ply", "--labels", truth, "-o", "c.html"]) == 0
    assert "30 of 1,500 scored points are wrong" in capsys.readouterr().out
