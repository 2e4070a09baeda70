import numpy as np
import pytest
from cloud_files import COUNT, LABELS, XYZ, write_cloud
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from viewer_pages import classes_of, counts, page_of, scene_of, values_of

from mmsparse import io
from mmsparse.visualization import draw_cloud, page
from mmsparse.visualization.colours import class_colour


def test_the_picture_puts_classes_where_they_are(tmp_path):
    xyz = np.random.default_rng(0).uniform(0, 100, (3000, 3)) + XYZ[0]
    cloud = io.PointCloud(xyz, {}, np.ones(len(xyz), bool))
    east = xyz[:, 0] > XYZ[0, 0] + 50
    draw_cloud(tmp_path / "a.png", cloud, labels=east, class_names=["$^$", "_b"], title="$\\x$")
    picture = imread(tmp_path / "a.png")[:-100, :, :3]  # without the legend
    colours = map(class_colour, ["$^$", "_b"])
    west, east = (np.nonzero(abs(picture - to_rgb(c)).max(2) < 0.02)[1] for c in colours)
    assert len(west) > 1000 and west.max() < east.min() + 10


def test_a_large_cloud_is_sampled_and_keeps_its_precision(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_DRAWN_POINTS", 25)
    cloud = io.read_points(write_cloud(tmp_path, "big.ply"))
    draw_cloud(tmp_path / "a.html", cloud, labels=LABELS)
    scene = scene_of(tmp_path / "a.html")
    xyz = np.column_stack([values_of(column, 25) for column in scene["xyz"]])
    gaps = np.abs(xyz[:, None] - cloud.xyz).max(2)
    assert gaps.min(1).max() < 1e-8 and sum(counts(scene).values()) == scene["total"] == COUNT
    assert classes_of(scene) == [f"class {label}" for label in LABELS[gaps.argmin(1)]]


@pytest.mark.parametrize("count", [0, 1])
def test_clouds_of_no_extent(tmp_path, count):
    cloud = io.PointCloud(XYZ[:count], {}, np.ones(count, bool))
    for name in ("a.png", "a.html"):
        draw_cloud(tmp_path / name, cloud, io.Boxes([], []), LABELS[:count])
    assert scene_of(tmp_path / "a.html")["total"] == count and imread(tmp_path / "a.png").size


def test_a_class_keeps_its_colour_and_name_in_any_company(tmp_path):
    cloud = io.PointCloud(XYZ[:3], {}, np.ones(3, bool))
    boxes = io.Boxes(np.ones((3, 7)), ["aardvark", "forklift", "Forklift"])
    for options in [
        dict(labels=[0, 0, 0], class_names=["Forklift"]),
        dict(labels=[1, 2, 40], class_names={1: "Car", 2: "pallet", 40: "Forklift"}),
        dict(labels=["zebra", "forklift", "Forklift"]),
        dict(boxes=boxes),
        dict(boxes=io.Boxes(np.ones((1, 7)), ["FORKLIFT"], [0.5]), class_names=["Car", "Forklift"]),
    ]:
        draw_cloud(tmp_path / "a.html", cloud, **options)
        kinds = [kind for one in page_of(tmp_path / "a.html")["legends"] for kind in one["classes"]]
        kinds += scene_of(tmp_path / "a.html")["groups"]
        kinds = [kind for kind in kinds if kind["name"].lower() == "forklift"]
        assert [(k["name"], k["colour"]) for k in kinds] == [("Forklift", class_colour("forklift"))]


def pixels_of(path, colour):
    """The rows and the columns."""
    return np.nonzero(abs(imread(path)[..., :3] - to_rgb(colour)).max(2) < 0.02)


def test_errors_show_in_a_picture_even_below_other_points(tmp_path):
    xyz = np.random.default_rng(0).uniform(0, 100, (20_000, 3))
    wrong = (xyz < [30, 30, 10]).all(1)
    cloud = io.PointCloud(xyz, {}, np.ones(len(xyz), bool))
    truth = np.where(xyz[:, 0] > 90, -1, 0)
    for name in ("a.html", "a.png"):
        draw_cloud(tmp_path / name, cloud, None, wrong, ["water", "wall"], truth=truth)
    kinds = page_of(tmp_path / "a.html")["legends"][0]["classes"]
    assert [(kind["name"], kind["points"]) for kind in kinds] == [
        ("right", (~wrong & (truth == 0)).sum()),
        ("not scored", (truth < 0).sum()),
        ("water as wall", wrong.sum()),
    ]
    height, width = imread(tmp_path / "a.png").shape[:2]
    rows, columns = pixels_of(tmp_path / "a.png", kinds[2]["colour"])
    rows, columns = rows[rows < height - 100], columns[rows < height - 100]  # less the legend
    assert len(rows) > 10 * wrong.sum() and rows.min() > height / 2 and columns.max() < width / 3


def test_the_side_view_shows_a_box_that_floats(tmp_path):
    xyz = np.random.default_rng(0).uniform(0, 1, (3000, 3)) * [40, 40, 0]
    cloud = io.PointCloud(xyz, {}, np.ones(len(xyz), bool))

    def gap_under_a_box_at(z):
        boxes, path = io.Boxes([[20, 20, z, 4, 2, 2, 0]], ["Car"]), tmp_path / "a.png"
        draw_cloud(path, cloud, boxes, ["water"] * len(xyz), side_view=True)
        above_legend = len(imread(path)) - 60
        rows = (pixels_of(path, class_colour(name))[0] for name in ("water", "Car"))
        ground, box = (own[own < above_legend].max() for own in rows)
        return ground - box

    assert abs(gap_under_a_box_at(0)) < 5 and gap_under_a_box_at(1) > 20


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(truth=[0]), "no labels to compare"),
        (dict(labels=[0], truth=[0, 1]), r"true labels are \(2,\) for 1 points"),
        (dict(point_range=[0, 0, 0, 1, 1]), "point_range"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        draw_cloud(tmp_path / "a.html", io.PointCloud(XYZ[:1], {}, np.ones(1, bool)), **options)
    assert not list(tmp_path.iterdir())
