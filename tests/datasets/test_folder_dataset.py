import numpy as np
import pytest
from own_folders import FAR, box_lines, detection_folder, save, save_csv, tile, yard

from mmsparse.datasets import FolderDataset
from mmsparse.datasets.folder import reading, store
from mmsparse.datasets.folder.block_splits import held_out_blocks, repeats
from mmsparse.datasets.folder.layout import find_layout
from mmsparse.utils.boxes import box_of_points

CLASSES = ["traffic cone", "forklift"]
BOX, ROWS = "1 2 3 4 5 6 0.5 Car\n", "1 2 3\n4 5 6\n"
GROUND = dict(task="segmentation", label_values={"ground": 2, "trees": [4, 5]})


def tiles(root, split, **settings):
    settings = GROUND | dict(label_field="label", block_size=10, split_by="blocks") | settings
    return FolderDataset(root, split, ["ground", "trees"], **settings)


@pytest.mark.parametrize(
    ("cloud", "label", "text", "kind"),
    [
        ("a.pcd", "a.json", "", "boxes"),
        ("a.PLY", "a.TXT", BOX, "boxes"),
        ("a.bin", "a.txt", "", "boxes"),
        ("a.bin", "a.csv", "Yard 3\nclass,x,y,z,dx,dy,dz,yaw\n", "boxes"),
        ("a.bin", "a.txt", "Saved 2024 01 05\n1\n2\n", "point_labels"),
        ("a.csv", "a.txt", BOX, "boxes"),
        ("Points/a.txt", "Labels/a.txt", BOX, "boxes"),
        ("scene/lidar/a.pcd", "scene/label/a.json", "", "boxes"),
        ("train/points/a.pcd.bin", "train/labels/a.txt", BOX, "boxes"),
        ("points/val/a.npy", "labels/val/a.txt", BOX, "boxes"),
        ("raw/a.las", "checked by Ann/a.json", "", "boxes"),
        ("pointclouds/a.ply", "labels/segmentation/a.bin", "", "point_labels"),
        ("00/velodyne/a.bin", "00/labels/a.label", "", "point_labels"),
        ("a.npy", "a_labels.npy", "", "point_labels"),
        ("a.txt", "a.labels", "", "point_labels"),
        ("a.xyz", "a.txt", "1\n2\n", "point_labels"),
        ("a.xyz", "a.txt", "ground\ntree\n", "point_labels"),
    ],
)
def test_layouts(tmp_path, cloud, label, text, kind):
    save(tmp_path / cloud, ROWS)
    save(tmp_path / label, np.arange(2) if label.endswith(".npy") else text)
    for other in ("README.txt", "notes.txt", "._a.pcd", "calib/a.txt", "work_dirs/a.json"):
        save(tmp_path / other, "some words\n")
    (frame,) = find_layout(tmp_path).frames
    assert (frame.name, getattr(frame, kind)) == (cloud, [tmp_path / label])
    assert len(frame.boxes + frame.point_labels) == 1


def test_the_labelling_tools_own_folders(shared):
    root = shared("data/labelling_tools")
    street = FolderDataset(root / "SUSTechPOINTS", "all", ["Car"])
    assert [len(street.load(i)["boxes"]) for i in range(len(street))] == [19, 21]
    (box,) = FolderDataset(root / "labelCloud", "all", ["cart"])[0]["boxes"]
    np.testing.assert_allclose(box[2:], [0.00546, 0.75, 0.55, 0.15, np.radians(-125)], atol=1e-5)
    room = FolderDataset(root / "labelCloud", "all", ["rest", "cart"], task="segmentation")[0]
    assert len(room["points"]) == 86357 and set(room["point_labels"]) == {0, 1}


def test_samples_have_the_users_classes_and_scaled_fields(tmp_path):
    sample = FolderDataset(detection_folder(tmp_path), "val", CLASSES, fields={"intensity": 255})[0]
    points, boxes, _ = yard(4)
    assert sample["id"] == "points/4.npy" and sample["labels"].tolist() == [1, 0, 1, 0]
    np.testing.assert_allclose(sample["boxes"], boxes, atol=1e-5)
    np.testing.assert_allclose(sample["points"], points / [1, 1, 1, 255], atol=1e-5)


def test_other_conventions_are_converted(tmp_path):
    def theirs(boxes, names):
        boxes[:, 2] += boxes[:, 5] / 2
        boxes[:, 6] = np.degrees(boxes[:, 6]) % 360
        return boxes, names

    root = detection_folder(tmp_path, 1, theirs)
    sample = FolderDataset(root, "all", CLASSES, box_z="centre", yaw_unit="degrees")[0]
    np.testing.assert_allclose(sample["boxes"], yard(0)[1], atol=1e-5)


def test_splits_by_name_list_and_folder(tmp_path):
    def stems(split):
        return [name.split("/")[-1][:-4] for name in FolderDataset(tmp_path, split, CLASSES).ids]

    detection_folder(tmp_path, 11)
    assert (stems("train"), stems("val")) == (list("012345678"), ["9", "10"])
    detection_folder(tmp_path / "Validation", 1)
    assert (len(stems("train")), stems("val")) == (11, ["0"])
    save(tmp_path / "ImageSets/train.txt", "3\n5.npy\n")
    with pytest.warns(UserWarning, match="in no list of a split: labels/0.txt, labels/1.txt"):
        assert (stems("train"), stems("val")) == (["3", "5"], ["0"])
        save(tmp_path / "ImageSets/val.txt", "7\n")
        assert (stems("train"), stems("val")) == (["3", "5"], ["0", "7"])


def test_an_unlabelled_cloud_is_not_taken_for_an_empty_one(tmp_path):
    detection_folder(tmp_path, 3)
    (tmp_path / "labels/0.txt").unlink()
    save(tmp_path / "labels/1.txt", "")
    with pytest.warns(UserWarning, match="no label file.*: points/0.npy"):
        dataset = FolderDataset(tmp_path, "all", CLASSES)
    assert [sample["boxes"].shape for sample in dataset] == [(0, 7), (4, 7)]


def test_blocks_hold_each_point_once_and_precisely(tmp_path):
    xyz, values = tile()
    save_csv(tmp_path / "tile.csv", xyz, label=values)
    train, val = tiles(tmp_path, "train"), tiles(tmp_path, "val")
    assert (len(train), len(val)) == (29, 7) and not set(train.ids) & set(val.ids)
    samples = [*train, *val]
    assert max(np.abs(s["points"][:, :2]).max() for s in samples) <= 5
    back = np.concatenate([s["points"] + s["meta"]["origin"] for s in samples])
    labels = np.concatenate([s["point_labels"] for s in samples])
    order, true_order = back[:, 0].argsort(), xyz[:, 0].argsort()
    np.testing.assert_allclose(back[order], xyz[true_order], atol=1e-6, rtol=0)
    assert (labels[order] == (values[true_order] == 5)).all()

    save_csv(tmp_path / "another.csv", *tile(1)[:1], label=values)
    assert set(val.ids) < set(tiles(tmp_path, "val").ids)  # a new tile moves no old block


def test_a_block_of_nothing_but_roof_is_high_up(tmp_path):
    xyz = np.mgrid[0:30, 0:30, 0:1].reshape(3, -1).T.astype(float)
    roof = (np.abs(xyz[:, :2] - 14.5) < 6).all(1)
    xyz[roof, 2] = 8
    save_csv(tmp_path / "tile.csv", xyz + FAR, label=np.where(roof, 5, 2))
    samples = list(tiles(tmp_path, "all"))
    assert samples[4]["point_labels"].all()
    assert all((s["points"][:, 2] == 8 * s["point_labels"]).all() for s in samples)


def test_objects_stay_whole_in_blocks(tmp_path):
    points, boxes, names = yard(0, count=12)
    points[:, :3] += FAR
    boxes[:, :3] += FAR
    save(tmp_path / "a.npy", points)
    save(tmp_path / "a.txt", box_lines(boxes, names))
    dataset = FolderDataset(tmp_path, "all", CLASSES, block_size=3)
    inside = [box_of_points(s["points"], s["boxes"]) for s in dataset if len(s["boxes"])]
    counts = np.concatenate([np.bincount(owner[owner >= 0]) for owner in inside])
    assert len(counts) == 12 and counts.min() >= 80
    with pytest.raises(ValueError, match=r"a\.npy lies more than 100000 from the origin"):
        FolderDataset(tmp_path, "all", CLASSES).check()


def test_every_class_is_shared_out_and_rare_ones_repeat():
    counts = np.zeros((100, 2), int)
    counts[:, 0], counts[40:45, 1] = 100, 50
    held = held_out_blocks(counts.sum(1), counts, 0.2)
    assert counts[held].sum(0).tolist() == [2000, 50]
    assert repeats(counts).tolist() == [1] * 40 + [3] * 5 + [1] * 55


def test_the_cache_is_used_and_rebuilt(tmp_path, cache, monkeypatch):
    reads, read = [], reading.read_points
    monkeypatch.setattr(reading, "read_points", lambda *given: reads.append(given) or read(*given))
    xyz, values = tile(count=500)
    save_csv(tmp_path / "data/tile.csv", xyz, label=values)

    def trees():
        return sum(s["point_labels"].sum() for s in tiles(tmp_path / "data", "all"))

    true = (values == 5).sum()
    assert (trees(), trees(), len(reads)) == (true, true, 1)
    save_csv(tmp_path / "data/tile.csv", xyz, label=7 - values)
    assert (trees(), len(reads)) == (500 - true, 2)
    (cached,) = cache.iterdir()
    whole = cached.read_bytes()
    for damaged in (whole[:1000], whole[:5000] + bytes(2000) + whole[7000:]):
        cached.write_bytes(damaged)
        reads.clear()
        assert (trees(), len(reads)) == (500 - true, 1)
    monkeypatch.setattr(store, "FORMAT_VERSION", -1)
    assert (trees(), len(reads)) == (500 - true, 2)
    monkeypatch.setenv("MMSPARSE_CACHE", str(cached))
    with pytest.warns(UserWarning, match="cannot cache"):
        assert (trees(), len(reads)) == (500 - true, 3)


def test_labels_beside_a_cloud_follow_its_finite_points(tmp_path):
    save(tmp_path / "a.npy", np.array([[0, 0, 0], [np.nan, 0, 0], [1, 1, 1], [2, 2, 2]]))
    save(tmp_path / "a.labels", "4\n2\n9\n2\n")
    dataset = FolderDataset(tmp_path, "all", ["ground", "trees"], **GROUND)
    assert dataset[0]["point_labels"].tolist() == [1, -1, 0]


def test_check_names_every_bad_file(tmp_path):
    detection_folder(tmp_path)
    save(tmp_path / "labels/1.txt", BOX + "1 2 3 4 5 six 0 Car\n")
    save(tmp_path / "labels/2.json", "[]")
    (tmp_path / "points/3.npy").write_bytes(b"\x93NUMPY")
    with pytest.raises(ValueError, match=r"(?s)3 files.*1\.txt, line 2.*two label files.*3\.npy"):
        FolderDataset(tmp_path, "train", CLASSES).check()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(fields={"label": 1}), "holds the labels"),
        (dict(fields={"red": 255}), "has no field red, only x, y, z, label"),
        (dict(fields={"red": 0}), "fields.red must be positive"),
        (dict(label_values={"ground": 2}), "needs a value for trees"),
        (dict(label_values={"ground": 2, "trees": 2}), "2 is both ground and trees"),
        (dict(block_size=None), "needs a block_size"),
        (dict(block_size=1e-12), "is it damaged"),
        (dict(task="boxes"), "task must be detection or segmentation"),
    ],
)
def test_bad_settings(tmp_path, settings, message):
    xyz, values = tile(count=50)
    save_csv(tmp_path / "tile.csv", xyz, label=values)
    with pytest.raises(ValueError, match=message):
        tiles(tmp_path, "train", **settings)


def test_point_labels_may_be_separated_by_tabs(tmp_path):
    np.save(tmp_path / "a.npy", np.eye(3))
    (tmp_path / "a.tsv").write_text("id\tlabel\n0\t1\n1\t0\n2\t1\n")
    dataset = FolderDataset(tmp_path, "all", ["soil", "roof"], "segmentation")
    assert dataset[0]["point_labels"].tolist() == [1, 0, 1]
