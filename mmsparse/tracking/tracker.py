"""The tracker: which box continues which track, and which tracks to report."""

import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmsparse.io import Boxes
from mmsparse.registry import TRACKERS
from mmsparse.tracking.belief import Judge, Track
from mmsparse.tracking.motion import BoxFilters
from mmsparse.utils.assignment import best_pairs
from mmsparse.utils.boxes import wrap_angle
from mmsparse.utils.checks import check_fraction, check_sizes

_UNKNOWN = (math.nan, math.nan)


class _Found(NamedTuple):
    """A frame's boxes, with no column left out."""

    boxes: np.ndarray
    names: Sequence[str]
    labels: np.ndarray
    scores: list[float]
    velocities: Sequence[Sequence[float]]


@TRACKERS.register_module()
class Tracker:
    """Gives the boxes of one recording ids and velocities, a frame at a time.

    It needs no settings for a detector or a class: it learns from the recording how exact the
    boxes are, and which scores tend to be false. Each class is tracked by itself.

    Args:
        max_age: For how many seconds a missed object keeps its id.
        min_confidence: A track is reported while the chance that it is an object is at least this.
            With 0, every box that goes in comes out.
        speed: How fast objects typically pass the sensor, in the boxes' units a second. By default
            it is three times the boxes' mean longest side.
        period: The seconds between frames that have no `time`.
    """

    def __init__(
        self,
        max_age: float = 2.0,
        min_confidence: float = 0.5,
        speed: float | None = None,
        period: float = 0.1,
    ) -> None:
        self.max_age, self.period = check_sizes("max_age and period", [max_age, period], 2)
        self.min_confidence = check_fraction("min_confidence", min_confidence)
        self.speed = None if speed is None else check_sizes("speed", [speed], 1)[0]
        self._tracks: list[Track] = []
        self._filters = BoxFilters()  # a row for each track
        self._judges: dict[str, Judge] = defaultdict(Judge)  # for each class
        self._labels: dict[str, int] = {}
        self._ids = itertools.count()
        self._frames = self._boxes_in = self._boxes_followed = 0
        self._time: float | None = None
        self._pose: np.ndarray | None = None
        self._length = 1.0  # a running mean of the boxes' longest sides

    def update(
        self, boxes: Boxes, time: float | None = None, pose: np.ndarray | None = None
    ) -> Boxes:
        """Takes the next frame. Call it for frames without boxes too.

        Args:
            boxes: What the detector found, in the cloud's frame. Scores may be on any scale.
                Velocities, if any, are over the ground, along the cloud's axes.
            time: In seconds, and later than the last. Give it for all frames or for none.
            pose: (4, 4) from the cloud's frame to a fixed one. Likewise for all frames or none.

        Returns:
            The tracked objects in the cloud's frame, with `ids` and `velocities`. Those are over
            the ground if there are poses, and else relative to the sensor. Boxes and scores are
            smoothed. A doubtful box is held back until it is seen again, and an object that was
            just missed is carried on, so the rows are not those of `boxes`.

        Raises:
            ValueError: A box, the time or the pose is unfit. The tracker is then as it was.
        """
        _check_boxes(boxes)
        pose = None if pose is None else _checked_pose(pose)
        step = self._step_to(time, pose)
        if pose is not None and self._pose is not None:
            self._filters.move(np.linalg.solve(pose, self._pose))
        self._time, self._pose = time, pose
        self._frames += 1
        self._note_sizes(boxes)
        self._filters.predict(step, self._speed, reach=20 * self._length if pose is None else 0)

        found = self._unpack(boxes)
        taken = self._continue(found, step)
        self._drop_lost()
        self._start(found, taken)
        # Without poses, a velocity over the ground is not that of the box in the cloud.
        if pose is not None and boxes.velocities is not None:
            own = [_UNKNOWN if track.misses else track.own_velocity for track in self._tracks]
            self._filters.correct_velocities(np.reshape(own, (-1, 2)), self._speed)
        if self._frames == 20 and self._boxes_followed + 1 < self._boxes_in / 30:
            warnings.warn(
                "hardly any box could be followed through the first 20 frames, and boxes that do "
                "not recur are left out. Are the frames consecutive, and their times and poses "
                "right?",
                stacklevel=2,
            )
        return self._report(scored=boxes.scores is not None)

    def _step_to(self, time: float | None, pose: np.ndarray | None) -> float:
        for name, now, before in (("time", time, self._time), ("pose", pose, self._pose)):
            if self._frames and (now is None) != (before is None):
                raise ValueError(f"give a {name} with every frame, or with none")
        if time is not None and not math.isfinite(time):
            raise ValueError(f"time must be a number of seconds, not {time}")
        if time is None or self._time is None:
            return self.period
        if time <= self._time:
            raise ValueError(
                f"time went from {self._time} to {time}; give the frames in order, and each "
                "recording to a tracker of its own"
            )
        return time - self._time

    @property
    def _speed(self) -> float:
        return self.speed or 3 * self._length

    def _note_sizes(self, boxes: Boxes) -> None:
        for sizes in boxes.boxes[:, 3:6].tolist():
            self._boxes_in += 1
            self._length += (max(sizes) - self._length) / min(self._boxes_in, 1000)

    def _unpack(self, boxes: Boxes) -> _Found:
        labels = [self._labels.setdefault(name, len(self._labels)) for name in boxes.names]
        return _Found(
            boxes.boxes,
            boxes.names,
            np.array(labels, int),
            [1.0] * len(boxes) if boxes.scores is None else boxes.scores.tolist(),
            [_UNKNOWN] * len(boxes) if boxes.velocities is None else boxes.velocities.tolist(),
        )

    def _match(self, found: _Found) -> tuple[np.ndarray, np.ndarray]:
        """The rows of tracks, and of the boxes that most likely continue them."""
        rows, columns, costs = self._filters.costs(found.boxes, found.labels, self._length)
        gains = np.zeros((len(self._tracks), len(found.boxes)))
        gates = [self._judges[n].gate(s) for n, s in zip(found.names, found.scores, strict=True)]
        doubts = [track.doubt for track in self._tracks]
        costs += np.array(doubts).take(rows)
        gains[rows, columns] = np.maximum(np.array(gates).take(columns) - costs, 0)
        return best_pairs(gains)

    def _continue(self, found: _Found, step: float) -> set[int]:
        """Gives the tracks their boxes, and returns the rows of those that were taken."""
        rows, columns = self._match(found)
        column_of = dict(zip(rows.tolist(), columns.tolist(), strict=True))
        yaws, found_yaws = self._filters.boxes[:, 6].tolist(), found.boxes[:, 6].tolist()
        settled = []
        for row, track in enumerate(self._tracks):
            if (column := column_of.get(row)) is None:
                self._judges[track.name].miss(track, step)
                continue
            if track.hits > 2 and not track.misses:
                settled.append(row)
            self._judges[track.name].hit(track, found.scores[column])
            track.own_velocity = found.velocities[column]
            track.vote(forwards=math.cos(found_yaws[column] - yaws[row]) > 0)
        self._filters.correct(rows, found.boxes.take(columns, 0), settled)
        self._boxes_followed += len(settled)
        return set(column_of.values())

    def _drop_lost(self) -> None:
        kept = []
        for row, track in enumerate(self._tracks):
            if track.unseen > self.max_age or track.hits < min(track.misses, 3):
                self._judges[track.name].end_gap(track, returned=False)
            else:
                kept.append(row)
        if len(kept) < len(self._tracks):
            self._tracks = [self._tracks[row] for row in kept]
            self._filters.keep(kept)

    def _start(self, found: _Found, taken: set[int]) -> None:
        columns = [column for column in range(len(found.boxes)) if column not in taken]
        if not columns:
            return
        boxes = found.boxes.take(columns, 0)
        tracks = []
        for column in columns:
            name, score = found.names[column], found.scores[column]
            tracks.append(self._judges[name].start(name, score, found.velocities[column]))
        rates = np.zeros((len(tracks), 2))
        if self._pose is None:
            rates = _velocities_or_zero(tracks) + self._flow(boxes)
        self._filters.add(boxes, found.labels.take(columns), rates, self._speed)
        self._tracks += tracks

    def _flow(self, boxes: np.ndarray) -> np.ndarray:
        """(N, 2) how the sensor's own motion seems to move such boxes, by the tracks near them."""
        rows = [row for row, t in enumerate(self._tracks) if t.hits > 2 and t.misses < 3]
        offsets = boxes[:, None, :2] - self._filters.boxes.take(rows, 0)[:, :2]
        weights = 1 / (1 + np.square(offsets).sum(2) / (4 * self._length) ** 2)
        own = _velocities_or_zero([self._tracks[row] for row in rows])
        flows = self._filters.rates.take(rows, 0)[:, :2] - own
        return weights @ flows / (weights.sum(1, keepdims=True) + 0.3)  # far ones say little

    def _report(self, scored: bool) -> Boxes:
        placed = self._filters.are_placed()
        rows = [
            row
            for row, track in enumerate(self._tracks)
            if track.confidence >= self.min_confidence
            and (
                not track.misses or (placed[row] and self._judges[track.name].is_still_there(track))
            )
        ]
        tracks = [self._tracks[row] for row in rows]
        for track in tracks:
            if track.id < 0:
                track.id = next(self._ids)
        boxes = self._filters.boxes.take(rows, 0)
        boxes[:, 6] = wrap_angle(boxes[:, 6] + [math.pi * (track.forwards < 0) for track in tracks])
        return Boxes(
            boxes,
            [track.name for track in tracks],
            np.array([track.score for track in tracks]) if scored else None,
            self._filters.rates.take(rows, 0)[:, :2],
            np.array([track.id for track in tracks]),
        )


def _velocities_or_zero(tracks: list[Track]) -> np.ndarray:
    """(T, 2) those that the detector last gave."""
    values = [0 if math.isnan(value) else value for t in tracks for value in t.own_velocity]
    return np.array(values).reshape(-1, 2)


def _check_boxes(boxes: Boxes) -> None:
    if not np.isfinite(boxes.boxes).all() or (boxes.boxes[:, 3:6] <= 0).any():
        raise ValueError("boxes must be finite, and their sizes positive")
    if boxes.scores is not None and not np.isfinite(boxes.scores).all():
        raise ValueError("scores must be finite")
    if boxes.velocities is not None and np.isinf(boxes.velocities).any():
        raise ValueError("velocities must be finite, or NaN for unknown")


def _checked_pose(pose: np.ndarray) -> np.ndarray:
    pose = np.array(pose, np.float64)
    if pose.shape != (4, 4) or not np.isfinite(pose).all():
        raise ValueError(f"pose must be a finite (4, 4) matrix, not {pose.tolist()}")
    turn = pose[:3, :3]
    if max(np.abs(turn @ turn.T - np.eye(3)).max(), np.abs(pose[3] - [0, 0, 0, 1]).max()) > 0.01:
        raise ValueError(
            f"pose must be a rotation, with the position in its last column, not {pose.tolist()}"
        )
    return pose
