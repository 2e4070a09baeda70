import json
import math

import numpy as np
import pytest
from cloud_files import RESAVED
from disk import write

from mmsparse import io
from mmsparse.utils.boxes import box_of_points, footprint_corners

BOXES = np.array([[10.5, -2.25, -1.5, 4, 2, 1.5, 0.5], [500_000.125, 5e6, 30, 1, 0.5, 2, -2.5]])
NAMES = ["Car", "cone"]
ROWS = [" ".join(map(str, box)) for box in BOXES.tolist()]
CENTRES = BOXES[:, :3] + BOXES[:, 5:6] * [0, 0, 0.5]
CALIBRATION = (
    "P2: 700 0 600 0 0 700 170 0 0 0 1 0\nR0_rect: 1 0 0 0 1 0 0 0 1\n"
    "Tr_velo_to_cam: 0 -1 0 0 0 0 -1 0 1 0 0 -0.25\n"
)


def assert_reads(path, boxes=BOXES, names=NAMES):
    found = io.read_boxes(path)
    np.testing.assert_allclose(found.boxes, boxes, rtol=0, atol=1e-6)
    assert [name.lower() for name in found.names] == [name.lower() for name in names]
    return found


def axes(values, names="xyz"):
    return dict(zip(names, values, strict=True))


def centroids(angles):
    objects = [
        {
            "name": name,
            "centroid": axes(centre),
            "dimensions": axes(box[3:6], ["length", "width", "height"]),
            "rotations": axes([0, 0, angle]),
        }
        for name, box, centre, angle in zip(NAMES, BOXES, CENTRES, angles, strict=False)
    ]
    return json.dumps({"objects": objects})


@pytest.mark.parametrize("way", RESAVED)
@pytest.mark.parametrize(
    "text",
    [
        f"{ROWS[0]} Car\n{ROWS[1]} cone\n",
        f"Car {ROWS[0]}\ncone {ROWS[1]}\n",
        f"id name x y z length width height heading\n1 Car {ROWS[0]}\n2 cone {ROWS[1]}\n",
    ],
    ids=["last", "first", "headed"],
)
def test_lines_however_they_were_saved(tmp_path, text, way):
    assert assert_reads(write(tmp_path / "a.txt", RESAVED[way](text))).scores is None


@pytest.mark.parametrize(
    "layout, name, score",
    [
        ("{} traffic cone", "traffic cone", None),
        ("traffic cone {} 0.5", "traffic cone", 0.5),
        ('{} "Type 2, B" 0.5', "Type 2, B", 0.5),
        ("{} 0.5 driver's", "driver's", 0.5),
        ("{} 3 # a note", "3", None),
        ("3 {}", "3", None),
        ("{} ve\u0301lo", "v\xe9lo", None),
        ("{} 3.000e+00", "3", None),
    ],
)
def test_classes_and_scores_of_lines(tmp_path, layout, name, score):
    found = assert_reads(write(tmp_path / "a.txt", layout.format(ROWS[0])), BOXES[:1], [name])
    assert found.scores == score


def test_labelcloud_centroids_in_either_unit(tmp_path):
    assert_reads(write(tmp_path / "a/degrees.json", centroids(np.degrees(BOXES[:, 6]) % 360)))
    assert_reads(write(tmp_path / "b/radians.json", centroids(BOXES[:, 6])))

    def yaw(folder):  # 0.5 could be either
        return io.read_boxes(write(tmp_path / folder / "small.json", centroids([0.5]))).boxes[0, 6]

    assert (yaw("a"), yaw("b")) == (math.radians(0.5), 0.5)
    write(tmp_path / "c/_classes.json", '{"format": "centroid_abs"}')
    assert yaw("c") == math.radians(0.5)
    with pytest.raises(ValueError, match=r"degrees or radians.*_classes\.json.*yaw_unit"):
        yaw("d")
    for unit, expected in [("radians", 0.5), ("degrees", math.radians(0.5))]:
        assert io.read_boxes(tmp_path / "d/small.json", yaw_unit=unit).boxes[0, 6] == expected
    settled_by = [io.box_dependencies(tmp_path / folder / "small.json") for folder in "acd"]
    assert settled_by == [[tmp_path / "a/degrees.json"], [tmp_path / "c/_classes.json"], []]


def test_neighbours_that_disagree_settle_nothing(tmp_path):
    for name, angle in [("a", 90), ("b", -1), ("c", 0.5)]:
        write(tmp_path / f"{name}.json", centroids([angle]))
    with pytest.raises(ValueError, match="degrees or radians"):
        io.read_boxes(tmp_path / "c.json")


def test_a_stated_convention_counts_only_where_the_file_has_none(tmp_path):
    stated = dict(box_z="centre", yaw_unit="degrees")
    plain = write(tmp_path / "plain.txt", "1 2 3 4 5 6 90 Car")
    assert io.read_boxes(plain, **stated).boxes.tolist() == [[1, 2, 0, 4, 5, 6, math.pi / 2]]
    write(tmp_path / "cloud.json", centroids(BOXES[:, 6]))
    for name in ("ours.json", "kitti.txt"):
        io.write_boxes(tmp_path / name, io.Boxes(BOXES, NAMES))
    for name in ("cloud.json", "ours.json", "kitti.txt"):
        np.testing.assert_allclose(io.read_boxes(tmp_path / name, **stated).boxes, BOXES, atol=1e-6)


def test_labelcloud_vertices(tmp_path):
    feet = footprint_corners(BOXES)[:, [2, 1, 0, 3]].tolist()
    objects = [
        {"name": name, "vertices": [[*xy, z] for z in (box[2], box[2] + box[5]) for xy in foot]}
        for name, box, foot in zip(NAMES, BOXES, feet, strict=True)
    ]
    assert_reads(write(tmp_path / "a.json", json.dumps({"objects": objects})))
    objects[1]["vertices"][2][0] += 1
    with pytest.raises(ValueError, match="object 2: its vertices"):
        io.read_boxes(write(tmp_path / "a.json", json.dumps({"objects": objects})))


def test_kitti_lines_in_each_frame(tmp_path):
    path, first = tmp_path / "labels/a.txt", (BOXES[:1], NAMES[:1])
    zeros = "Car 0 0 0 0 0 0 0 1.5 2 4"
    with pytest.raises(ValueError, match="kitti_untransformed"):
        io.read_boxes(write(path, f"{zeros} 10.5 -2.25 -0.75 0.5"))
    settings = write(tmp_path / "labels/_classes.json", '{"format": "kitti_untransformed"}')
    assert_reads(path, *first)
    settings.unlink()
    dont_care = "DontCare -1 -1 -10 1 2 3 4 -1 -1 -1 -1000 -1000 -1000 -10"
    write(path, f"Car 0 0 1 5 5 9 9 1.5 2 4 2.25 1.5 10.25 {-0.5 - math.pi / 2}\n{dont_care}")
    with pytest.raises(ValueError, match=r"calib/a\.txt is missing"):
        io.read_boxes(path)
    write(tmp_path / "calib/a.txt", CALIBRATION)
    assert_reads(path, *first)
    write(tmp_path / "labels/_classes.json", '{"format": "kitti"}')
    assert_reads(write(path, f"{zeros} 2.25 1.5 10.25 {math.pi / 2 - 0.5}"), *first)
    assert io.box_dependencies(path) == [path.with_name("_classes.json"), tmp_path / "calib/a.txt"]


def test_what_is_written_reads_back(tmp_path):
    names = ['#a "b", c', "Fußgänger\n"]
    boxes = io.Boxes(BOXES, names, [0.25, 1], [[1, 2], [3, 4]])
    for name in ("a.json", "a.txt"):
        io.write_boxes(tmp_path / name, boxes)
        io.write_boxes(tmp_path / "empty" / name, io.Boxes([], []))
        assert io.read_boxes(tmp_path / "empty" / name).boxes.shape == (0, 7)
    found = assert_reads(tmp_path / "a.json", names=[names[0], "Fußgänger"])
    assert found.scores.tolist() == [0.25, 1] and found.velocities.tolist() == [[1, 2], [3, 4]]
    assert_reads(tmp_path / "a.txt", names=["_a__b___c", "Fußgänger_"])
    first = (tmp_path / "a.txt").read_text().split()[8:16]
    assert list(map(float, first)) == [1.5, 2, 4, 2.25, 1.5, 10.5, -2.070796, 0.25]
    with pytest.raises(ValueError, match="box 1: a number is not finite"):
        io.write_boxes(tmp_path / "a.json", io.Boxes(BOXES * np.nan, NAMES))


def test_a_box_without_a_velocity_has_nan(tmp_path):
    expected = [[1, -2], [np.nan, np.nan]]
    text = f"class x y z dx dy dz yaw vx vy\nCar {ROWS[0]} 1 -2\ncone {ROWS[1]}  \n"
    found = assert_reads(write(tmp_path / "a.csv", text.replace(" ", ",")))
    np.testing.assert_equal(found.velocities, expected)
    io.write_boxes(tmp_path / "a.json", found)
    assert "NaN" not in (tmp_path / "a.json").read_text()
    np.testing.assert_equal(io.read_boxes(tmp_path / "a.json").velocities, expected)
    document = json.loads(centroids(BOXES[:, 6]))
    document["objects"][0]["velocity"] = axes([1, -2, 0])
    found = assert_reads(write(tmp_path / "b.json", json.dumps(document)))
    np.testing.assert_equal(found.velocities, expected)


def test_a_box_may_lean_only_a_little(tmp_path):
    def leaning(degrees):
        document = json.loads(centroids(np.degrees(BOXES[:, 6]) % 360))
        document["objects"][1]["rotations"]["x"] = degrees
        return write(tmp_path / "a.json", json.dumps(document))

    assert_reads(leaning(355))
    with pytest.raises(ValueError, match="object 2: leans by 90 degrees"):
        io.read_boxes(leaning(90))


def test_version_1_of_our_json(tmp_path):
    boxes = [{"name": n, "box": box} for n, box in zip(NAMES, BOXES.tolist(), strict=True)]
    text = json.dumps({"format": "mmsparse-boxes", "version": 1, "boxes": boxes})
    assert_reads(write(tmp_path / "a.json", "\ufeff" + text))


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.txt", ""),
        ("a.txt", "Frame 12\n"),
        ("a.csv", "x,y,z,dx,dy,dz,yaw,class\n"),
        ("a.json", "[]"),
        ("a.json", "\n"),
    ],
)
def test_a_frame_may_be_empty(tmp_path, name, text):
    assert len(io.read_boxes(write(tmp_path / name, text))) == 0


@pytest.mark.parametrize(
    "name, text, problem",
    [
        ("a.txt", f"{ROWS[0]} Car\n\n1.5 2", "line 3: 2 values"),
        ("a.txt", f"1 2 3\n{ROWS[0]} Car\n", "line 1: 3 values"),
        ("a.txt", "Car 10.5", "line 1"),
        ("a.txt", ROWS[0], "line 1: 7 values"),
        ("a.txt", f"{ROWS[0]} 0.25", "line 1"),
        ("a.txt", f"{ROWS[0]} Type 2", "line 1: a score of 2"),
        ("a.txt", "3 1.5 2.5 1.5 4 2 1.5 0", "line 1: the first value may be x"),
        ("a.txt", f"12 {ROWS[0]} Car", "line 1: the first value may be x"),
        ("a.txt", "1 2 3 4 5 6 90 Car", "line 1: a yaw of 90 looks like degrees"),
        ("a.txt", "1 2 3 4 0 6 7 Car", "line 1: length, width and height"),
        ("a.txt", "1 2 nan 4 5 6 7 Car", "line 1: a number is not finite"),
        ("a.json", '[\n{"psr": ', "line 2: truncated"),
        ("a.json", '[{"psr": {}}]', "object 1: it has no 'position'"),
        ("a.json", '{"frames": []}', "not boxes"),
        ("a.json", '{"objects": [{"classTitle": "car"}]}', "not boxes in a format"),
        ("a.json", '[{"translation": [1, 2, 3]}]', "not boxes in a format"),
        ("a.json", "[" * 100_000, "not JSON"),
        ("a.json", '{"format": "mmsparse-boxes", "version": 2}', "version 2"),
    ],
    ids=lambda value: value[:20],
)
def test_faults_name_the_file_and_the_place(tmp_path, name, text, problem):
    with pytest.raises(ValueError, match=f"{name}.*{problem}"):
        io.read_boxes(write(tmp_path / name, text))


def test_labelclouds_box_holds_the_points_that_it_labelled(shared):
    folder = shared("data/labelling_tools/labelCloud")
    cloud = io.read_points(folder / "pointclouds/exemplary.ply")
    path = folder / "labels/segmentation/exemplary.bin"
    boxes = io.read_boxes(folder / "labels/exemplary.json")
    assert boxes.names == ["cart"] and io.read_class_names(path)[1] == "cart"
    inside, cart = box_of_points(cloud.xyz, boxes.boxes) == 0, io.read_point_labels(path) == 1
    assert (inside & cart).sum() > max(0.95 * inside.sum(), 0.75 * cart.sum())


@pytest.mark.parametrize("frame, count", [("000950", 19), ("000965", 21)])
def test_sustechpoints_boxes_hold_points(shared, frame, count):
    folder = shared("data/labelling_tools/SUSTechPOINTS/example")
    boxes = io.read_boxes(folder / f"label/{frame}.json")
    owners = box_of_points(io.read_points(folder / f"lidar/{frame}.pcd").xyz, boxes.boxes)
    assert len(boxes) == count and len(set(owners) - {-1}) >= count - 1
    psr = json.loads((folder / f"label/{frame}.json").read_text())[0]["psr"]
    assert boxes.boxes[0, 2] == psr["position"]["z"] - psr["scale"]["z"] / 2
