"""Structured and organised arrays, and `min_score`."""

import numpy as np
import pytest
import torch
from toy_checkpoints import cloud, save_lively
from toy_configs import pointpillars, segmentor

from mmsparse import load_model

POINTS = cloud(600)
RETURNED = np.arange(800) % 4 > 0


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    configs = {"boxes": pointpillars(), "labels": segmentor()}
    return [load_model(save_lively(one, folder / f"{key}.pth")) for key, one in configs.items()]


def forms():
    grid = np.zeros((800, 4), np.float32)
    grid[RETURNED], grid[4, :3], grid[~RETURNED, 3] = POINTS, np.nan, 0.5
    layout = [("ring", "u2"), ("Intensity", ">f4"), ("z", "f4"), ("X", "f4"), ("y", "f4")]
    records = np.zeros(800, layout)
    for column, name in enumerate(["X", "y", "z", "Intensity"]):
        records[name] = grid[:, column]
    grid = grid.reshape(20, 40, 4)
    return [grid, torch.from_numpy(grid), records.reshape(20, 40), records]


def test_they_give_what_their_returns_give(models):
    detector, labeller = models
    boxes, labels = detector.predict(POINTS).boxes, labeller.predict(POINTS).labels
    assert len(boxes) and len(set(labels)) > 1
    arrays = forms()
    for found in (*map(detector.predict, arrays), *detector.predict(arrays[::-1])):
        np.testing.assert_allclose(found.boxes, boxes, atol=1e-4)
    for array, shape in zip(arrays, [(20, 40)] * 3 + [(800,)], strict=True):
        found = labeller.predict(array)
        assert found.labels.shape == found.values.shape == shape
        assert (found.labels.ravel()[RETURNED] == labels).all()
        assert (found.labels.ravel()[~RETURNED] == -1).all()
    assert (arrays[0][0, 0, :3] == 0).all()  # the caller's array is left alone
    with pytest.raises(ValueError, match="no field intensity, only x, y, z"):
        detector.predict(arrays[3][["X", "y", "z"]])


def test_min_score(models):
    detector, labeller = models
    found = detector.predict(POINTS)
    count = int(np.flatnonzero(np.diff(found.scores))[2]) + 1
    kept = detector.predict(POINTS, min_score=found.scores[count - 1]).to_boxes()
    assert (kept.boxes == found.boxes[:count]).all() and len(kept) == count
    assert kept.names == [found.classes[label] for label in found.labels[:count]]
    with pytest.raises(ValueError, match="from 0 to 1"):
        detector.predict(POINTS, min_score=30)
    with pytest.raises(ValueError, match="labels points"):
        labeller.predict(POINTS, min_score=0.5)
