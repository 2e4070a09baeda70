"""The folders of labelling tools: what is written, what is read, and which labels count."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from own_folders import FAR, save, yard

from mmsparse.datasets import FolderDataset
from mmsparse.datasets.folder.layout import find_layout
from mmsparse.datasets.folder.tool_labels import unmarked_exports
from mmsparse.io import Boxes, PointCloud, read_boxes, read_point_labels, read_points
from mmsparse.io.labelling import TOOLS
from mmsparse.io.pcd import write_cloud
from mmsparse.utils.boxes import box_of_points

DATA = Path(__file__).parents[3] / "shared/data"
CLASSES = ["Forklift", "traffic cone"]
KINDS = [(tool, tracked) for tool in TOOLS for tracked in (False, True)]


def frame(seed, tracked=False):
    points, boxes, names = yard(seed)
    cloud = PointCloud(points[:, :3], {"intensity": points[:, 3]}, np.ones(len(points), bool))
    return cloud, Boxes(boxes, names, np.full(4, 0.5), ids=[7, 0, -1, 12] if tracked else None)


def written(folder, tool, tracked=False):
    with TOOLS[tool](folder, CLASSES, tracked) as writer:
        for index in range(3):
            writer.add(f"scan {index}", *frame(index, tracked))
    return folder


def labelled(folder):
    return [Path(one.name).stem for one in find_layout(folder).frames if one.boxes]


def resave(folder, change):
    """Rewrites every label file as a tool would, after `change` of each table in it."""
    for path in folder.rglob("[!._]*.json"):
        path.write_text(json.dumps(json.loads(path.read_text(), object_hook=change), indent=4))


@pytest.mark.parametrize(("tool", "tracked"), KINDS)
def test_boxes_come_back_as_they_were_written(tmp_path, tool, tracked):
    save(written(tmp_path, tool, tracked) / "reviewed.txt", "*")
    frames = find_layout(tmp_path).frames
    assert len(frames) == 3
    for index, one in enumerate(frames):
        (cloud, boxes), found = frame(index, tracked), read_boxes(*one.boxes, cloud=one.cloud)
        np.testing.assert_allclose(found.boxes, boxes.boxes, atol=1e-12)
        assert found.names == boxes.names and found.scores is None
        np.testing.assert_equal(found.ids, boxes.ids)
        np.testing.assert_allclose(read_points(one.cloud).xyz, cloud.xyz, atol=1e-6)


@pytest.mark.parametrize(("tool", "tracked"), KINDS)
def test_only_corrected_or_reviewed_prelabels_count(tmp_path, tool, tracked):
    folder, x = written(tmp_path, tool, tracked), frame(1)[1].boxes[0]
    decimals = 2 if tool == "cvat" else 8
    resave(
        folder, lambda t: {k: round(v, decimals) if type(v) is float else v for k, v in t.items()}
    )
    assert labelled(folder) == []
    with pytest.raises(ValueError, match=r"unedited pre-labels.*reviewed\.txt"):
        FolderDataset(folder, "all", CLASSES)

    turns = {"labelcloud": math.degrees(x[6]) % 360}
    turn = turns.get(tool, math.remainder(x[6] - (tool == "supervisely") * math.pi / 2, math.tau))
    edited = {"x": 0, "y": 0, "z": round(turn, decimals)}
    resave(folder, lambda table: table | {"z": turn + 2} if table == edited else table)
    assert labelled(folder) == ["scan 1"]
    save(folder / "reviewed.txt", "\ufeffChecked:\r\n\r\nscan 2.pcd\r\n")
    assert labelled(folder) == ["scan 1", "scan 2"]


@pytest.mark.parametrize("tool", TOOLS)
def test_clouds_without_boxes_are_not_taken_for_empty_scenes(tmp_path, tool):
    with TOOLS[tool](tmp_path, CLASSES) as writer:
        writer.add("extracted", frame(0)[0])
        writer.add("nothing found", frame(1)[0], Boxes([], []))
    layout = find_layout(tmp_path)
    assert len(layout.frames) == 2 and labelled(tmp_path) == []
    assert "labels without a cloud" not in layout.left_out.values()


@pytest.mark.parametrize(
    ("tool", "file", "geometry"),
    [
        ("labelcloud", "labels/a.json", [1, 2, 4, 6, 3, 2, 0, 0, 270]),
        ("sustech", "label/a.json", [1, 2, 4, 6, 3, 2, 0, 0, -math.pi / 2]),
        ("supervisely", "ds0/ann/a.pcd.json", [1, 2, 4, 0, 0, -math.pi, 3, 6, 2]),
        ("cvat", "ds0/ann/a.pcd.json", [1, 2, 4, 0, 0, -math.pi / 2, 6, 3, 2]),
    ],
)
def test_each_tool_gets_its_own_convention(tmp_path, tool, file, geometry):
    with TOOLS[tool](tmp_path, ["Car"]) as writer:
        path = writer.add("a", frame(0)[0], Boxes([[1, 2, 3, 6, 3, 2, -math.pi / 2]], ["Car"]))
    numbers = []
    json.loads(path.read_text(), parse_float=numbers.append, parse_int=numbers.append)
    assert path == tmp_path / file and list(map(float, numbers)) == pytest.approx(geometry)


@pytest.mark.parametrize("tool", TOOLS)
def test_a_second_run_loses_no_correction(tmp_path, tool):
    resave(written(tmp_path, tool), lambda t: t | {"x": t["x"] + 0.1} if t.get("x") else t)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(FileExistsError):
        written(tmp_path, tool)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def test_labelclouds_own_folder_is_added_to_in_its_own_format(tmp_path):
    classes = [{"name": name.upper(), "id": 9 - label} for label, name in enumerate(CLASSES)]
    settings = json.dumps({"classes": classes, "format": "centroid_rel"})
    save(tmp_path / "labels/_classes.json", settings)
    cloud, boxes = frame(0)
    save(tmp_path / "pointclouds/a.npy", cloud.xyz)
    save(tmp_path / "pointclouds/b.npy", cloud.xyz + 1)
    labels = np.arange(len(cloud)) % 2
    for _ in range(2):
        with TOOLS["labelcloud"](tmp_path, CLASSES) as writer:
            writer.add("a", cloud, boxes, labels)
            with pytest.raises(FileExistsError, match="has other points"):
                writer.add("b", cloud, boxes)
    assert not list(tmp_path.rglob("*.pcd"))
    assert (tmp_path / "labels/_classes.json").read_text() == settings
    found = read_boxes(tmp_path / "labels/a.json")
    np.testing.assert_allclose(found.boxes, boxes.boxes)
    assert found.names == [name.upper() for name in boxes.names]
    np.testing.assert_equal(read_point_labels(tmp_path / "labels/segmentation/a.bin"), 9 - labels)
    assert not find_layout(tmp_path).frames[0].point_labels


def test_projected_clouds_move_with_their_boxes_to_where_float32_holds_them(tmp_path):
    cloud, boxes = frame(0)
    far = PointCloud(cloud.xyz + FAR, {}, cloud.kept)
    with TOOLS["sustech"](tmp_path, CLASSES) as writer, pytest.warns(match="x by -512000"):
        path = writer.add("a", far, Boxes(boxes.boxes + np.pad(FAR, (0, 4)), boxes.names))
    shift = read_boxes(path).boxes[0, :3] - boxes.boxes[0, :3]
    assert b"SIZE 4 4 4\n" in (tmp_path / "lidar/a.pcd").read_bytes()
    np.testing.assert_allclose(
        read_points(tmp_path / "lidar/a.pcd").xyz - shift, cloud.xyz, atol=1e-4
    )


def tracklets(folder, length_tag, width_tag):
    """Frame 1 is a gap in every track."""
    cloud, boxes = frame(0)
    tracks = ""
    for name, (x, y, z, length, width, height, yaw) in zip(boxes.names, boxes.boxes, strict=True):
        place = (
            f"<tx>{x}</tx><ty>{y}</ty><tz>{z + height / 2}</tz><rx>0</rx><ry>0</ry><rz>{yaw}</rz>"
        )
        poses = "".join(f"<item>{place}<truncation>{t}</truncation></item>" for t in (0, 2, 0))
        size = f"<{length_tag}>{length}</{length_tag}><{width_tag}>{width}</{width_tag}>"
        tracks += f"<item><objectType>{name}</objectType>{size}<l>{height}</l>"
        tracks += f"<first_frame>0</first_frame><poses>{poses}</poses></item>"
    for name in "abc":
        write_cloud(folder / f"velodyne_points/data/{name}.pcd", cloud)
    save(folder / "frame_list.txt", "0 c\n1 b\n2 a\n")
    xml = f"<boost_serialization><tracklets>{tracks}</tracklets></boost_serialization>"
    return save(folder / "tracklet_labels.xml", xml), boxes


@pytest.mark.parametrize("tags", ["wh", "hw"])
def test_the_points_tell_the_length_of_cvats_tracklets(tmp_path, tags):
    path, boxes = tracklets(tmp_path, *tags)
    assert labelled(tmp_path) == ["a", "c"]
    found = read_boxes(path, cloud=tmp_path / "velodyne_points/data/c.pcd")
    np.testing.assert_allclose(found.boxes, boxes.boxes)
    assert found.ids.tolist() == [1, 2, 3, 4]


def test_prelabels_are_known_by_their_clouds_in_cvats_tracklets(tmp_path):
    path, boxes = tracklets(tmp_path / "export", "w", "h")
    cloud, clouds = frame(0)[0], path.parent / "velodyne_points/data"
    assert unmarked_exports(find_layout(path.parent)) == {path}
    with TOOLS["cvat"](tmp_path / "upload", CLASSES) as writer:
        writer.add("a", cloud, boxes)
        writer.add("c", cloud, boxes[:3])  # to which the export has added a box
    shutil.copytree(tmp_path / "upload/ds0/pointcloud", clouds, dirs_exist_ok=True)
    assert labelled(path.parent) == ["c"] and not unmarked_exports(find_layout(path.parent))
    save(path.with_name("reviewed.txt"), "a")
    assert labelled(path.parent) == ["a", "c"]


def test_tracklets_that_the_points_do_not_settle_are_refused(tmp_path):
    path, _ = tracklets(tmp_path, "w", "h")
    for cloud in tmp_path.rglob("*.pcd"):
        write_cloud(cloud, PointCloud(np.full((1, 3), 99.0), {}, np.ones(1, bool)))
    with pytest.raises(ValueError, match="whether h or w"):
        read_boxes(path, cloud=cloud)


def test_cvats_datumaro_export_trains_with_its_subsets_as_splits(tmp_path):
    cuboid = {"type": "cuboid_3d", "position": [1, 2, 4], "rotation": [0, 0, 0.5], "label_id": 1}
    shapes = [
        cuboid | {"scale": [6, 3, 2], "attributes": {"track_id": 3, "outside": outside}}
        for outside in (False, True)
    ]
    for subset in ("Train", "Validation"):
        write_cloud(tmp_path / f"point_clouds/{subset}/a.pcd", frame(0)[0])
        categories = {"label": {"labels": [{"name": name} for name in CLASSES]}}
        document = {"categories": categories, "items": [{"id": "a", "annotations": shapes}]}
        save(tmp_path / f"annotations/{subset}.json", json.dumps(document))
    dataset = FolderDataset(tmp_path, "val", CLASSES)
    assert dataset.ids == ["point_clouds/Validation/a.pcd"] and dataset[0]["labels"].tolist() == [1]
    assert dataset[0]["boxes"].tolist() == [[1, 2, 3, 6, 3, 2, 0.5]]


@pytest.mark.skipif(not DATA.is_dir(), reason="needs ../shared/data")
def test_a_real_episodes_boxes_hold_their_points():
    layout = find_layout(DATA / "supervisely_kitti_episode")
    first, second = (read_boxes(*one.boxes, cloud=one.cloud) for one in layout.frames)
    xyz = read_points(layout.frames[0].cloud).xyz.astype(np.float32)
    owners = box_of_points(xyz, first.boxes.astype(np.float32))
    assert np.bincount(owners + 1)[1:].tolist() == [23, 6, 38, 20]
    assert second.ids.tolist() == [4185079, 4185076, 4185075, 4185077]
    assert "the boxes of 106 clouds that are not there" in layout.left_out.values()
