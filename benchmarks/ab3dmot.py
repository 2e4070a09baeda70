"""A plain AB3DMOT (Weng et al., 2020), with its settings for KITTI: the peer of our tracker."""

import itertools
import math

import numpy as np
from scipy.optimize import linear_sum_assignment

from mmsparse.evaluation.tracking import iou_table
from mmsparse.io import Boxes
from mmsparse.utils.boxes import footprint_corners, wrap_angle

# The state is a box's seven values, then its speeds along x, y and z.
STEP = np.eye(10) + np.eye(10, k=7)
PROCESS_NOISE = np.diag([1.0] * 7 + [0.01] * 3)


def giou(tracks: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    iou = iou_table(tracks, boxes)
    union = np.add.outer(tracks[:, 3:6].prod(1), boxes[:, 3:6].prod(1)) / (1 + iou)
    top = np.maximum.outer(tracks[:, 2] + tracks[:, 5], boxes[:, 2] + boxes[:, 5])
    height = top - np.minimum.outer(tracks[:, 2], boxes[:, 2])
    first, second = (footprint_corners(side).tolist() for side in (tracks, boxes))
    hull = np.reshape([hull_area(a + b) for a in first for b in second], iou.shape)
    return iou - 1 + union / (hull * height)


def hull_area(points: list[list[float]]) -> float:
    points, area = sorted(points), 0.0
    for side in (points, points[::-1]):
        chain: list[list[float]] = []
        for x, y in side:
            while len(chain) > 1:
                (ax, ay), (bx, by) = chain[-2:]
                if (bx - ax) * (y - ay) > (by - ay) * (x - ax):
                    break
                chain.pop()
            chain.append([x, y])
        area += sum(a[0] * b[1] - a[1] * b[0] for a, b in itertools.pairwise(chain))
    return area / 2


def nearness(tracks: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    return -np.linalg.norm(tracks[:, None, :3] - boxes[:, :3], axis=2)


def hungarian(affinity: np.ndarray) -> list[tuple[int, int]]:
    return list(zip(*linear_sum_assignment(affinity, maximize=True), strict=True))


def greedy(affinity: np.ndarray) -> list[tuple[int, int]]:
    pairs: dict[int, int] = {}
    for index in np.argsort(-affinity, axis=None).tolist():
        row, column = divmod(index, affinity.shape[1])
        if row not in pairs and column not in pairs.values():
            pairs[row] = column
    return list(pairs.items())


# The affinity, its least value, the matcher, the hits to be reported and the misses to be dropped.
SETTINGS = {
    "Car": (giou, -0.2, hungarian, 3, 2),
    "Pedestrian": (giou, -0.4, greedy, 1, 4),
    "Cyclist": (nearness, -2, hungarian, 3, 4),
}


class Track:
    def __init__(self, box: np.ndarray, score: float, number: int) -> None:
        self.state = np.r_[box, 0, 0, 0]
        self.variance = np.diag([10.0] * 7 + [10000.0] * 3)
        self.score, self.id, self.hits, self.misses = score, number, 1, 0

    def predict(self) -> None:
        self.state = STEP @ self.state
        self.variance = STEP @ self.variance @ STEP.T + PROCESS_NOISE
        self.misses += 1

    def correct(self, box: np.ndarray, score: float) -> None:
        self.state[6] += math.pi * round((box[6] - self.state[6]) / math.pi)
        gain = self.variance[:, :7] @ np.linalg.inv(self.variance[:7, :7] + np.eye(7))
        self.state += gain @ (box - self.state[:7])
        self.variance -= gain @ self.variance[:7]
        self.score, self.hits, self.misses = score, self.hits + 1, 0


class AB3DMOT:
    def __init__(self) -> None:
        self.tracks: dict[str, list[Track]] = {name: [] for name in SETTINGS}
        self.frames, self.numbers = 0, itertools.count()

    def update(self, boxes: Boxes) -> Boxes:
        self.frames += 1
        shown = [
            (name, track)
            for name in SETTINGS
            for track in self._update_class(name, boxes[np.array(boxes.names, str) == name])
        ]
        values = np.reshape([track.state[:7] for _, track in shown], (-1, 7))
        values[:, 6] = wrap_angle(values[:, 6])
        scores, ids = (np.array([getattr(t, key) for _, t in shown]) for key in ("score", "id"))
        return Boxes(values, [name for name, _ in shown], scores, ids=ids)

    def _update_class(self, name: str, found: Boxes) -> list[Track]:
        assert found.scores is not None
        measure, least, match, hits, age = SETTINGS[name]
        tracks, unmatched = self.tracks[name], set(range(len(found)))
        for track in tracks:
            track.predict()
        if tracks and unmatched:
            affinity = measure(np.array([track.state[:7] for track in tracks]), found.boxes)
            for row, column in match(affinity):
                if affinity[row, column] >= least:
                    tracks[row].correct(found.boxes[column], found.scores[column])
                    unmatched.remove(column)
        tracks += [Track(found.boxes[i], found.scores[i], next(self.numbers)) for i in unmatched]
        tracks[:] = [track for track in tracks if track.misses < age]
        return [track for track in tracks if track.hits >= hits or self.frames <= hits]
