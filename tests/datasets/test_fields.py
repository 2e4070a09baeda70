"""A sample's own fields, through every transform and into a batch."""

import numpy as np
import pytest
from lidar_files import box_at, points_in, to_local

from mmsparse.datasets import LidarDataset, SimulatedDataset, transforms
from mmsparse.structures import Batch, Field, declare, take_points

CLASSES = ["Car", "Pole"]
BENDING = ["RandomGables", "RandomStretch", "RandomTilt", "RandomWaves"]
STEPS = {
    "BlurFields": dict(columns=[7]),
    "DropColor": dict(probability=1, first_column=7),
    "FilterRange": dict(point_range=(-25, -25, -9, 25, 25, 9)),
    "JitterObjects": {},
    "JitterPoints": dict(std=1e-5, limit=1e-5),
    "LaserMix": dict(pitch_range=(-8, 0)),
    "Mix3D": dict(probability=1, transforms=[dict(type="RandomRotate")]),
    "PasteObjects": dict(fill_to=dict(Car=6, Pole=3), min_points=1),
    "PolarMix": dict(paste_classes=["Pole"]),
    "RandomBlock": dict(size=40, num_points=30),
    "RandomChoice": dict(transforms=[dict(type="RandomRotate"), dict(type="ShufflePoints")]),
    "RandomFlip": dict(x=0.5),
    "RandomRotate": {},
    "RandomShift": {},
    "RandomThin": dict(least=0.5),
    "RandomScale": dict(scale_range=(0.5, 2)),
    "ShufflePoints": {},
}
FIELDS = {
    "points": Field("point", {(4, 5, 6): "direction"}),
    "serial": Field("point"),
    "code": Field("point"),
    "centre": Field("point", "position"),
    "to_centre": Field("point", "displacement"),
    "track": Field("box", padding=-1),
    "name": Field("box"),
    "heading": Field("box", "direction"),
    "path": Field("box", "position"),
    "table": Field("sample"),
}


def heading(boxes):
    return np.stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6])], 1)


def path(boxes):
    """(G, 2, 2): one and two lengths ahead."""
    return boxes[:, None, :2] + np.float32([[1], [2]]) * (heading(boxes) * boxes[:, 3:4])[:, None]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


class Marked(LidarDataset):
    """Each field can be worked out from the geometry, or from a number that its row carries."""

    def __init__(self, pipeline=()):
        super().__init__(list("abcd"), CLASSES, pipeline)

    def load(self, index):
        rng = np.random.default_rng(index)
        places = [(x, 8 * index - 12) for x in (-30, -14, 12, 22)]
        boxes = np.float32([box_at(x, y, rng.uniform(-3, 3)) for x, y in places])
        xyz = np.concatenate([points_in(box, 10)[:, :3] for box in boxes]).astype("f4")
        track, serial = 4 * index + np.arange(4), 40 * index + np.arange(40)
        centre = boxes[:, :3].repeat(10, 0)
        points = np.column_stack([xyz, serial, unit(centre - xyz), np.ones((40, 3))])
        return {
            "points": points.astype("f4"),
            "point_labels": serial // 10 % 3 - 1,
            "serial": serial.astype(np.uint16),
            "code": (serial[:, None, None] % [[2, 3], [5, 7]]).astype(np.int8),
            "centre": centre,
            "to_centre": (centre - xyz).astype("f8"),
            "boxes": boxes,
            "labels": track % 3 - 1,
            "velocities": heading(boxes) * boxes[:, 3:4],
            "track": track,
            "name": np.array([f"no. {number}" for number in track]),
            "heading": heading(boxes),
            "path": path(boxes),
            "table": np.arange(40),  # as long as the points, by chance
            "fields": FIELDS,
        }


def assert_in_step(sample):
    def close(actual, expected):
        np.testing.assert_allclose(actual, expected, atol=2e-3)

    points, serial, boxes, track = (sample[key] for key in ("points", "serial", "boxes", "track"))
    close(points[:, 3], serial)
    close(sample["point_labels"], serial.astype(int) // 10 % 3 - 1)
    close(sample["code"], serial[:, None, None] % [[2, 3], [5, 7]])
    close(sample["to_centre"], sample["centre"] - points[:, :3])
    close(points[:, 4:7], unit(sample["to_centre"]))
    close(sample["labels"], track % 3 - 1)
    close(sample["heading"], heading(boxes))
    close(sample["velocities"], heading(boxes) * boxes[:, 3:4])
    close(sample["path"], path(boxes))
    close(sample["table"], np.arange(40))
    assert sample["name"].tolist() == [f"no. {number}" for number in track]
    assert (serial.dtype, sample["code"].dtype, points.dtype) == (np.uint16, np.int8, np.float32)


def test_every_transform_is_tried():
    assert sorted([*STEPS, *BENDING]) == sorted(transforms.__all__)


@pytest.mark.parametrize("name", BENDING)
def test_what_bends_points_refuses_boxes(name):
    dataset = Marked([dict(type=name)])
    with pytest.raises(ValueError, match="boxes cannot follow"):
        for seed in range(20):
            dataset.sample(0, seed)


@pytest.mark.parametrize("first", STEPS)
def test_any_pipeline_keeps_fields_in_step(first):
    rng = np.random.default_rng(list(STEPS).index(first))
    for seed in range(6):
        names = [first, *rng.choice(list(STEPS), seed).tolist()]
        dataset = Marked([dict(type=name, **STEPS[name]) for name in names])
        samples = [dataset.sample(index, (seed, index)) for index in range(4)]
        batch = Batch.pack(samples)
        for key in ("serial", "code", "to_centre"):
            expected = np.concatenate([sample[key] for sample in samples])
            np.testing.assert_array_equal(batch[key].numpy(), expected, strict=True)
        for row, sample in enumerate(samples):
            assert_in_step(sample)
            count = len(sample["boxes"])
            np.testing.assert_array_equal(batch["path"][row, :count], sample["path"])
            assert (batch["track"][row, count:] == -1).all()
        assert batch["table"].shape == (4, 40) and "name" not in batch


@pytest.mark.parametrize("name", ["JitterObjects", "LaserMix", "PasteObjects", "PolarMix"])
def test_objects_keep_their_boxes(name):
    dataset, changed = Marked([dict(type=name, **STEPS[name])]), False
    for seed in range(8):
        sample = dataset.sample(seed % 4, seed)
        changed |= not np.array_equal(sample["points"], dataset.load(seed % 4)["points"])
        labelled = sample["point_labels"] >= 0
        for serial, centre in zip(
            *(sample[k][labelled] for k in ("serial", "centre")), strict=True
        ):
            own = sample["boxes"][sample["track"] == serial // 10]
            assert np.abs(own[:, :3] - centre).max(1).min() < 1e-4
    assert changed


def with_field(key, make, **fields):
    def add(sample):
        sample[key] = make(sample)
        declare(sample, **fields)
        return sample

    return add


@pytest.mark.parametrize("name", sorted(STEPS.keys() - {"JitterPoints"}))
@pytest.mark.parametrize("kind", [np.array, list])
def test_an_undeclared_array_is_an_error(name, kind):
    add = with_field("extra", lambda sample: kind(sample["serial"]))
    settings = dict(y=1) if name == "RandomFlip" else STEPS[name]
    with pytest.raises(ValueError, match=r"extra of sample a is not declared: .*extra=Field"):
        Marked([add, dict(type=name, **settings)])[0]


@pytest.mark.parametrize(
    ("make", "field", "step", "message"),
    [
        (lambda s: np.zeros(3), Field("point"), "ShufflePoints", "there are 40 points"),
        (lambda s: [0] * 40, Field("point"), "ShufflePoints", "must be a NumPy array"),
        (lambda s: np.zeros((4, 4)), Field("box", "direction"), "RandomRotate", "last axis"),
        (lambda s: np.ones((4, 3), int), Field("box", "direction"), "RandomRotate", "floating"),
        (lambda s: np.zeros(40), Field("point"), "LaserMix", "has no extra.*after mixing"),
        (lambda s: np.zeros(4), Field("box"), "PasteObjects", "has no extra.*after mixing"),
        (lambda s: np.zeros(4, int), Field("box", missing=np.nan), "PasteObjects", "cannot be nan"),
    ],
)
def test_a_field_that_does_not_fit_is_an_error(make, field, step, message):
    dataset = Marked([with_field("extra", make, extra=field), dict(type=step, **STEPS[step])])
    with pytest.raises(ValueError, match=message):
        list(dataset)


@pytest.mark.parametrize(
    "fields",
    [
        lambda: {"a": Field("points")},
        lambda: {"a": Field("point", "normal")},
        lambda: {"a": Field("point", {4: "direction"})},
        lambda: {"a": Field("point", {(4, 5): "direction", (5, 6): "direction"})},
        lambda: {"a": "point"},
        lambda: {"points": Field("point", "direction")},
        lambda: {"velocities": Field("point", "displacement")},
        lambda: {"batch_index": Field("point")},
    ],
)
def test_wrong_declarations(fields):
    with pytest.raises(ValueError, match=r"must|may only|fixed meaning"):
        take_points({"points": np.zeros((2, 7)), "fields": fields()}, [0])


def test_missing_fills_the_rows_of_samples_without_the_field():
    add = with_field("seen", lambda sample: np.ones(4, "i2"), seen=Field("box", missing=-7))
    sample = Marked([add, dict(type="PasteObjects", **STEPS["PasteObjects"])])[0]
    assert sample["seen"].tolist() == np.where(sample["track"] < 4, 1, -7).tolist()
    assert -7 in sample["seen"]
    assert Batch.pack([Marked()[0], sample])["seen"][0, :2].tolist() == [-7, -7]


def test_a_view_of_the_points_turns_once():
    add = with_field("xyz", lambda s: s["points"][:, :3], xyz=Field("point", "position"))
    sample = Marked([add, dict(type="RandomRotate")])[0]
    np.testing.assert_array_equal(sample["xyz"], sample["points"][:, :3])


def test_a_batch_says_how_to_declare_what_it_lacks():
    sample = Marked()[0] | {"extra": [1]}
    with pytest.raises(ValueError, match=r"needs extra.*extra=Field"):
        Batch.pack([sample])["extra"]


def test_the_cached_objects_gain_a_field_that_the_dataset_gains():
    class Growing(SimulatedDataset):
        grown = False

        def load(self, index):
            sample = super().load(index)
            if self.grown:
                sample["height"] = sample["points"][:, 2]
                declare(sample, height=Field("point"))
            return sample

    for Growing.grown in (False, True):
        sample = Growing("a", pipeline=[transforms.PasteObjects(dict(Car=20))], length=2)[0]
    np.testing.assert_array_equal(sample["height"], sample["points"][:, 2])


def test_a_dataset_of_arrays_in_memory_as_numpy_makes_them(cache):
    """In float64, with no id and no source, and kept from one epoch to the next."""
    boxes = np.array([box_at(10, 0), box_at(20, 0)])
    frames = [
        {"points": points_in(box, 9).astype(float), "boxes": box[None], "labels": np.zeros(1, int)}
        for box in boxes
    ]

    class Kept(LidarDataset):
        def load(self, index):
            return frames[index]

    def brighten(sample):
        sample["points"][:, 3] += 1
        return sample

    steps = [brighten, transforms.PasteObjects(dict(Car=3)), transforms.JitterObjects()]
    dataset = Kept(["a", "b"], ["Car"], steps)
    first, again = dataset[0], dataset[0]
    np.testing.assert_equal(again, first)
    assert (first["id"], len(first["boxes"]), dataset.metainfo) == ("a", 2, {"classes": ("Car",)})
    local = to_local(first["points"][9:], first["boxes"][0])
    np.testing.assert_allclose(local, to_local(frames[0]["points"], boxes[0]), atol=1e-5)
    assert not list(cache.glob("*"))
