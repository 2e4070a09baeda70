"""A caller who has only NumPy and a file's `steps` gets what `predict` gives.

The programs run eagerly here. test_export_command.py shows that tracing keeps what they do.
"""

import functools
import json
import re
from itertools import product

import numpy as np
import pytest
import torch
from toy_checkpoints import POINT_BRANCH, cloud, save_lively
from toy_configs import pointpillars, segmentor

from mmsparse import load_model
from mmsparse.datasets.encoding import Encoding, scaled
from mmsparse.datasets.input_spread import InputSpread
from mmsparse.datasets.terrain import measure
from mmsparse.export.check import check
from mmsparse.export.description import describe
from mmsparse.export.programs import Detection, Segmentation
from mmsparse.export.scaling import Scaling, inner_divisors
from mmsparse.inference import Predictor
from mmsparse.models.segmentors.blocks import Blocks
from mmsparse.ops import nms3d

CONFIGS = {
    "detector": pointpillars,
    "voxels": segmentor,
    "points": lambda: segmentor(**POINT_BRANCH),
    "windows": lambda: segmentor(model__centred=True, model__aligned=True),
    "room": lambda: segmentor(model__in_channels=7),
}
PROJECTED = [500_000.3, 4_000_000.7, 120.1, 0]


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    path = tmp_path_factory.mktemp("steps") / "model.pth"

    @functools.cache
    def load(name):
        model = load_model(save_lively(CONFIGS[name](), path), device="cpu").module
        if name == "windows":
            model.blocks = Blocks([22, 16], 0.25, None)
        return model

    return load


class Caller:
    """Does what the steps say, with the numbers that they give. It must use every step."""

    def __init__(self, about, program):
        self.about, self.program, self.used = about, program, set()

    def step(self, words):
        """The numbers at the # of the step that has these words, or None."""
        pattern = re.escape(words).replace(r"\#", r"(\d+(?:\.\d+)?)")
        for step in self.about["steps"]:
            if match := re.search(pattern, step):
                self.used.add(step)
                return [float(number) for number in match.groups()] or True
        return None

    def predict(self, points):
        points = points.copy()
        divisor = self.about["divisors"]["intensity"]
        if self.step("Divide intensity by the 99th percentile"):
            points[:, 3] = (points[:, 3] / np.percentile(abs(points[:, 3]), 99)).clip(-2, 2)
            divisor = {"cloud": 1}[divisor]
        if self.step("height above the ground, as mmsparse.datasets.terrain.measure"):
            assert self.step("units of # m") == [1] and self.step("Replace intensity by sigmoid")
            heights, ranks = measure(points[:, :3], points[:, 3:], np.arange(len(points)))
            points[:, 2], points[:, 3:], divisor = heights, ranks, {"local": 1}[divisor]
        assert divisor == 1
        found = getattr(self, f"from_{self.about['origin']}")(points)
        assert self.used == set(self.about["steps"])
        return found

    def run(self, points, origin=(0, 0, 0)):
        points = np.c_[points[:, :3] - origin, points[:, 3:]].astype(np.float32)
        found = {key: rows.numpy() for key, rows in self.program(torch.tensor(points)).items()}
        if "boxes" in found and self.step("Add what you subtracted to the boxes"):
            assert self.step("The file sees only the range")
            found["boxes"] = found["boxes"] + [*origin, 0, 0, 0, 0]
        return found

    def lowest(self, points):
        """The 2nd percentile of z."""
        z = points[:, 2]
        if self.step("Leave pits out of the next step's percentile of z. Lay 10 x 10 cells"):
            low, high = np.percentile(points[:, :2], [1, 99], axis=0)
            cells = np.floor((points[:, :2] - low) / (high - low) * 10).clip(0, 9) @ [10, 1]
            heights = [np.sort(z[cells == cell]) for cell in set(cells)]
            q1, q3 = np.percentile([one[len(one) // 10] for one in heights], [25, 75])
            z = z[z >= q1 - 1.5 * (q3 - q1) - max(high - low) / 100]
        return np.percentile(z, 2)

    def from_sensor(self, points):
        sizes = self.step(
            "strips of # that overlap by at least # of that, and each strip's extent in y likewise "
            "with blocks of #"
        )
        if not sizes:
            return self.run(points)
        assert self.step("highest sum of `logits`")

        def windows(rows, axis, size):
            values = points[rows, axis]
            slack = max(np.ptp(values) - size, 0)
            starts = np.linspace(0, slack, int(np.ceil(slack / size / (1 - sizes[1]))) + 1)
            return [
                rows[abs(values - values.min() - at - size / 2) <= size / 2 + 1e-9] for at in starts
            ]

        sums = np.zeros((len(points), len(self.about["classes"])))
        for strip in windows(np.arange(len(points)), 0, sizes[0]):
            for rows in windows(strip, 1, sizes[2]):
                sums[rows] += self.run(points[rows])["logits"]
        return {"labels": sums.argmax(1)}

    def from_floor(self, points):
        assert self.step("mean of their 1st and 99th percentiles from x and y, and its 2nd")
        middle = np.percentile(points[:, :2], [1, 99], axis=0).mean(0)
        return self.run(points, [*middle, self.lowest(points)])

    def from_corner(self, points):
        assert self.step("Subtract their lowest values") and self.step("over their highest values")
        assert self.about["columns"][3:] == ["intensity", "x_share", "y_share", "z_share"]
        xyz = points[:, :3] - points[:, :3].min(0)
        return self.run(np.c_[xyz, points[:, 3:], xyz / xyz.max(0)])

    def from_block(self, points):
        if self.step("Cut x and y at the multiples"):
            return self.blended(points)
        size, margin = self.step(
            "fewest equal columns at most # wide. Take each in turn: its own points, then those "
            "within # of it"
        )
        xy = points[:, :2]
        counts = np.ceil(np.ptp(xy, axis=0) / size)
        sides = np.ptp(xy, axis=0) / counts
        cells = np.floor((xy - xy.min(0)) / sides).clip(0, counts - 1)
        columns = {tuple(c): np.flatnonzero((cells == c).all(1)) for c in np.unique(cells, axis=0)}
        floors = {cell: self.lowest(points[rows]) for cell, rows in columns.items()}
        labels, parts = np.empty(len(points), int), []
        for cell, own in columns.items():
            middle, floor = xy.min(0) + (np.array(cell) + 0.5) * sides, floors[cell]
            others = np.concatenate([rows for rows in columns.values() if rows is not own])
            rows = np.r_[own, others[(abs(xy[others] - middle) <= sides / 2 + margin).all(1)]]
            if self.step("lowest 2nd percentile among the column and its eight neighbours"):
                floor = min(z for one, z in floors.items() if max(abs(np.subtract(one, cell))) < 2)
            else:
                assert self.step("column's middle from x and y, and its 2nd percentile from z")
            found = self.run(points[rows], [*middle, floor])
            if self.step("Keep the labels of the column's own points"):
                labels[own] = found["labels"][: len(own)]
            else:
                (past,) = self.step("those whose centre is within # of the column")
                kept = (abs(found["boxes"][:, :2] - middle) <= sides / 2 + past).all(1)
                parts.append({key: values[kept] for key, values in found.items()})
        return self.suppressed(parts) if parts else {"labels": labels}

    def suppressed(self, parts):
        (iou,) = self.step("suppress boxes of one class above a BEV IoU of #")
        found = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        apart = found["boxes"] - [*PROJECTED, 0, 0, 0]
        apart[:, 0] += 100 * found["labels"]
        kept = nms3d(torch.tensor(apart).float(), torch.tensor(found["scores"]), iou).numpy()
        return {key: values[kept] for key, values in found.items()}

    def blended(self, points):
        size, overlap = self.step("multiples of #. Widen each column that has points by #")
        lattice = self.step("from x and y the multiples of # and # nearest the column's middle")
        (ramp,) = self.step("min(d / #, 1)")
        xy, classes = points[:, :2], np.arange(len(self.about["classes"]))
        sums = np.zeros((len(points), len(classes)))
        for middle in (np.unique(xy // size, axis=0) + 0.5) * size:
            weights = ((size / 2 + overlap - abs(xy - middle)) / ramp).clip(0, 1).prod(1)
            rows = weights > 0
            floor = self.lowest(points[rows]) if self.step("those points' 2nd percentile") else 0
            found = self.run(points[rows], [*np.round(middle / lattice) * lattice, floor])
            scored = self.step("weights times `shares`")
            shares = found["shares"] if scored else found["labels"][:, None] == classes
            sums[rows] += shares * weights[rows, None]
        return {"labels": sums.argmax(1)}


@pytest.mark.parametrize(
    ("name", "divisor", "left", "settings"),
    [
        ("detector", 255, 1, {}),
        ("detector", "cloud", 1, {}),
        ("detector", "cloud", "cloud", dict(recentre=True, skip_pits=True)),
        ("detector", 255, 1, dict(block_size=9)),
        ("voxels", "cloud", 1, dict(recentre=True)),
        ("voxels", "cloud", "cloud", dict(block_size=9, skip_pits=True)),
        ("voxels", 255, 1, dict(block_size=4, block_overlap=1.5)),
        ("points", "local", "local", dict(block_size=4, block_overlap=1.5, unit=1, terrain=True)),
        ("windows", "cloud", "cloud", {}),
        ("room", 255, 1, dict(room=True)),
    ],
)
def test_following_the_steps_gives_what_predict_does(module, name, divisor, left, settings):
    predictor = Predictor(module(name), Encoding({"intensity": divisor}, **settings))
    rng = np.random.default_rng(0)
    points = rng.uniform([-8, -8, -1.5, 0], [8, 8, -1.3, 255], (1500, 4))
    if name == "windows":
        points = cloud(1500) * [1, 1, 1, 255]
    if settings.get("skip_pits"):
        points[(abs(points[:, :2] - 3) < 1.4).all(1), 2] -= 0.6
    points += PROJECTED if settings else 0
    about = json.loads(json.dumps(describe(predictor)))
    assert about["divisors"] == {"intensity": left}
    kind = Detection if name == "detector" else Segmentation
    got = Caller(about, kind(predictor.module, inner_divisors(predictor))).predict(points)
    want = predictor.predict(points, check=False)
    assert len(set(want.labels)) > 1
    assert got["labels"].tolist() == want.labels.tolist()
    if name == "detector":
        np.testing.assert_allclose(got["boxes"], want.boxes, rtol=0, atol=1e-3)


def test_the_steps_ask_for_the_sweeps_of_the_training(module):
    about = describe(Predictor(module("detector"), Encoding(zeros=1, sweeps=4)))
    assert about["columns"] == ["x", "y", "z", "zero"]
    assert Caller(about, None).step("Append the # sweeps before the cloud") == [4]


@pytest.mark.parametrize(
    ("values", "named"),
    [((1, 2, 6), " or of class 7 or of class 18."), ((1, 2, 7), " or of class 18.")],
)
def test_the_steps_name_the_noise_that_the_ground_is_found_without(module, values, named):
    tiles = dict(block_size=4, block_overlap=1.5, unit=1, terrain=True, values=values)
    for skip_noise in (True, False):
        encoding = Encoding({"intensity": "local"}, skip_noise=skip_noise, **tiles)
        about = describe(Predictor(module("points"), encoding))
        assert bool(Caller(about, None).step(f"points that are withheld{named}")) == skip_noise


@pytest.mark.parametrize(("divisor", "tops"), [(255, {"intensity": 204}), ("cloud", {})])
def test_a_file_says_how_large_its_fields_were_in_training(module, divisor, tops):
    spread = InputSpread(None, [[0.5, 0.8, 0.9]])
    predictor = Predictor(module("voxels"), Encoding({"intensity": divisor}), spread)
    assert describe(predictor)["typical_tops"] == tops


def test_the_graphs_percentile_is_numpys():
    rng, scaling = np.random.default_rng(0), Scaling([4, "cloud"], 6)
    for count, gaps in product([0, 1, 2, 99, 100, 101, 202, 1234], [0, 0.3, 1]):
        points = rng.standard_cauchy((count, 6)).astype(np.float32)
        points[rng.random(count) < gaps, 1], points[rng.random(count) < 0.1, 4] = np.nan, np.inf
        points[:, 4] *= count != 202 or np.nan
        got, counted = (one.numpy() for one in scaling(torch.from_numpy(points)))
        want = points[counted]
        want[:, 3], want[:, 4] = want[:, 3] / 4, scaled(want[:, 4], "cloud")
        np.testing.assert_allclose(got[counted], want, rtol=1e-3)


@pytest.mark.parametrize("divisor", [255, "cloud"])
def test_the_check_sees_a_file_that_does_not_scale(module, divisor):
    model = module("windows")
    check(model, Segmentation(model, [divisor]), [divisor])
    with pytest.raises(ValueError, match="labels differ"):
        check(model, Segmentation(model), [divisor])
