"""The tracker: which box continues which track, and which tracks to believe."""

import math

import numpy as np

from mmsparse.io import Boxes
from mmsparse.registry import TRACKERS
from mmsparse.tracking import motion
from mmsparse.tracking.learning import NoiseLevels, RateByScore
from mmsparse.utils.assignment import best_pairs
from mmsparse.utils.boxes import wrap_angle
from mmsparse.utils.checks import check_fraction, check_sizes

_TRACK = np.dtype(
    [
        *motion.FIELDS,
        ("id", int),  # -1 until it is first reported
        ("label", int),
        ("hits", int),
        ("misses", int),  # in a row
        ("unseen", float),  # seconds
        ("belief", float),  # the log odds that it is an object, when it was last seen
        ("score", float),  # a running mean
        ("last_score", float),
        ("forwards", float),  # the lead of the boxes that pointed its way over those that did not
        ("own_velocity", float, 2),  # the detector's last, or 0
    ]
)

# First guesses of standard deviations, for x, y, z, dx, dy, dz and yaw.
NOISE = np.array([0.05, 0.05, 0.04, 0.05, 0.05, 0.05, 0.06])  # of a box, in its own sizes
AGILITY = np.array([0.1, 0.1, 0.02, 0, 0, 0, 0.2])  # of rates after a second, in speeds or rad/s
FIRST_RATE = np.array([1, 1, 0.03, 0, 0, 0, 0.2])  # of a new track's rates, likewise
SWAY = 0.04  # rad/s after a second, of a sensor whose poses are unknown
SLACK = np.array([0.1, 0.1, 0.15, 0.15, 0.15, 0.15, 0.25])  # added in matching, in sizes
GATE = 6.0
TAIL = 6.0
HIT = 2.0
LEAST_HIT = 0.4
MISS = 1.0
MOST_BELIEF = 6.0
BELIEF_COST = 0.5
COAST = 0.5
RETURN = 0.55
WEAK = 1.0
FLOW = 0.3
MOST_COASTED = 5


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
        self._tracks = np.zeros(0, _TRACK)
        self._labels: dict[str, int] = {}
        self._frames = self._next_id = self._boxes_seen = 0
        self._time: float | None = None
        self._pose: np.ndarray | None = None
        self._length = 1.0  # the mean of the boxes' longest sides
        self._noise = NoiseLevels()
        self._starts = RateByScore(prior=0.6, memory=400, neighbours=10)
        self._repeats = RateByScore(prior=0.8, memory=2000, neighbours=30)
        # Of the believed tracks that were missed so many times running, how many came back.
        self._gaps = np.full(MOST_COASTED + 2, 2.0)
        self._returns = np.array([2, 1.4, 1, 0.6, 0.4, 0.2, 0])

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
            motion.move(self._tracks, np.linalg.solve(pose, self._pose))
        self._time, self._pose = time, pose
        self._frames += 1

        found = self._as_tracks(boxes)
        self._predict(step)
        rows, columns = self._match(found)
        self._learn_outcomes(rows)
        self._continue(rows, found.take(columns))
        self._start(np.delete(found, columns))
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

    def _as_tracks(self, boxes: Boxes) -> np.ndarray:
        """The track that each box would start."""
        for name in boxes.names:
            if name not in self._labels:
                self._labels[name] = len(self._labels)
                self._noise.add_class()
        found = np.zeros(len(boxes), _TRACK)
        if not len(boxes):
            return found
        self._boxes_seen = min(self._boxes_seen, 1000) + len(boxes)
        lengths = boxes.boxes[:, 3:6].max(1)
        self._length += (lengths.sum() - len(boxes) * self._length) / self._boxes_seen
        found["box"] = boxes.boxes
        found["label"] = [self._labels[name] for name in boxes.names]
        found["score"] = found["last_score"] = 1 if boxes.scores is None else boxes.scores
        found["own_velocity"] = np.nan if boxes.velocities is None else boxes.velocities
        doubt = self._repeats.best / self._repeats(found["score"])
        noise = self._noise.factors(found["label"])[0] * (NOISE * _sizes(boxes.boxes)) ** 2
        found["box_variance"] = noise * np.minimum(doubt, 2)[:, None] ** WEAK
        return found

    def _in_speeds(self, values: np.ndarray) -> np.ndarray:
        return values * np.array([self._speed] * 6 + [1])

    def _predict(self, step: float) -> None:
        tracks = self._tracks
        box = tracks["box"]
        noise, agility = self._noise.factors(tracks["label"])
        guess = np.tile(self._in_speeds(AGILITY) ** 2, (len(tracks), 1))
        if self._pose is None:  # when the sensor turns, far objects seem to swerve most
            reach = np.minimum(np.abs(box[:, 1::-1]), 20 * self._length)
            guess[:, :2] += (SWAY * reach) ** 2
        motion.predict(tracks, step, agility * guess, noise * (NOISE * _sizes(box)) ** 2)
        tracks["misses"] += 1
        tracks["unseen"] += step

    def _match(self, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows of tracks, and of the boxes that most likely continue them."""
        tracks = self._tracks
        box = tracks["box"]
        variance = tracks["box_variance"] + (SLACK * _sizes(box)) ** 2
        # Only near boxes of a track's class are weighed.
        offsets = found["box"][:, :2] - box[:, None, :2]
        distances = (offsets * offsets) @ np.ones(2)
        near = distances < 100 * (variance[:, :1] + variance[:, 1:2])
        rows, columns = (near & (found["label"] == tracks["label"][:, None])).nonzero()

        variance = variance.take(rows, 0) + found["box_variance"].take(columns, 0)
        squares = motion.residuals(found["box"].take(columns, 0), box.take(rows, 0)) ** 2 / variance
        # Student's distribution, as detectors make large errors now and then.
        cost = (TAIL + 2) / 2 * np.log1p((squares[:, 0] + squares[:, 1]) / TAIL)
        cost += np.log1p(squares[:, 2:] / 3) @ SHAPE
        cost += np.log(variance[:, 0] * variance[:, 1] / self._length**4) / 2
        belief = tracks["belief"] - MISS * (tracks["misses"] - 1)
        cost += np.minimum(BELIEF_COST * np.logaddexp(0, -belief), MOST_DOUBT).take(rows)
        gains = np.zeros(near.shape)
        gains[rows, columns] = np.maximum(GATE - cost, 0)
        return best_pairs(gains)

    def _learn_outcomes(self, rows: np.ndarray) -> None:
        tracks = self._tracks
        seen = np.zeros(len(tracks), bool)
        seen[rows] = True
        recent = tracks["misses"] == 1
        new = recent & (tracks["hits"] == 1)
        for rate, which in ((self._repeats, recent), (self._starts, new)):
            rate.learn(tracks["last_score"][which].tolist(), seen[which].tolist())
        ended = (tracks["belief"] > 2) & ~recent & (seen | (tracks["unseen"] > self.max_age))
        for row in ended.nonzero()[0]:
            gap = min(tracks["misses"][row] - 1, MOST_COASTED)
            self._gaps[1 : gap + 1] += 1
            self._returns[1 : gap + 1] += seen[row]

    def _continue(self, rows: np.ndarray, found: np.ndarray) -> None:
        tracks = self._tracks.take(rows)
        before = tracks["surprise"].copy()
        motion.correct(tracks, found["box"], found["box_variance"])
        steady = (tracks["misses"] == 1) & (tracks["hits"] > 3)
        self._noise.learn(tracks["label"][steady], before[steady], tracks["surprise"][steady])
        self._take_velocities(tracks, found["own_velocity"])

        yaw = tracks["box"][:, 6]
        votes = tracks["forwards"] + np.sign(np.cos(found["box"][:, 6] - yaw))
        yaw += np.pi * (votes < 0)
        tracks["forwards"] = np.minimum(np.abs(votes), 10)

        doubt = np.log((1.02 - self._repeats(found["score"])) / (1.02 - self._repeats.best))
        belief = tracks["belief"] - MISS * np.minimum(tracks["misses"] - 1, 3)
        tracks["belief"] = np.minimum(belief + np.maximum(HIT - doubt, LEAST_HIT), MOST_BELIEF)
        tracks["hits"] += 1
        tracks["score"] += (found["score"] - tracks["score"]) / np.minimum(tracks["hits"], 10)
        tracks["last_score"] = found["score"]
        tracks["misses"] = tracks["unseen"] = 0
        self._tracks.put(rows, tracks)

    def _take_velocities(self, tracks: np.ndarray, velocities: np.ndarray) -> None:
        unknown = np.isnan(velocities)
        if self._pose is not None and not unknown.all():
            motion.correct_velocities(tracks, velocities, (0.1 * self._speed) ** 2)
        tracks["own_velocity"] = np.where(unknown, 0, velocities)

    def _start(self, found: np.ndarray) -> None:
        """Adds the new tracks, and drops those that were missed for too long."""
        tracks = self._tracks
        patient = (tracks["hits"] > 2) | (tracks["misses"] <= tracks["hits"] + NEW_MISSES)
        tracks = self._tracks = tracks.compress(patient & (tracks["unseen"] <= self.max_age))
        if not len(found):
            return
        found["id"], found["hits"], found["forwards"] = -1, 1, 1
        chance = self._starts(found["score"])
        found["belief"] = np.log(chance / (1 - chance))
        found["rate_variance"] = self._in_speeds(FIRST_RATE) ** 2
        self._take_velocities(found, found["own_velocity"].copy())
        if self._pose is None:
            found["rate"][:, :2] = found["own_velocity"] + self._flow(found["box"][:, :2])
        self._tracks = np.concatenate([tracks, found], dtype=_TRACK)

    def _flow(self, places: np.ndarray) -> np.ndarray:
        """(N, 2) how the sensor's own motion seems to move things there, by the tracks nearby."""
        tracks = self._tracks
        offsets = (places[:, None] - tracks["box"][:, :2]) / (4 * self._length)
        weights = ((tracks["hits"] > 2) & (tracks["misses"] < 3)) / (1 + (offsets**2).sum(2))
        flows = tracks["rate"][:, :2] - tracks["own_velocity"]
        return weights @ flows / (weights.sum(1, keepdims=True) + FLOW)

    def _report(self, scored: bool) -> Boxes:
        tracks = self._tracks
        chance = 1 / (1 + np.exp(-tracks["belief"]))
        back = (self._returns / self._gaps).take(tracks["misses"], mode="clip")
        variance, box = tracks["box_variance"], tracks["box"]
        placed = variance[:, 0] + variance[:, 1] < COAST**2 * box[:, 3] * box[:, 4]
        carried = (chance * back > RETURN) & placed & (tracks["id"] >= 0)
        rows = ((chance >= self.min_confidence) & ((tracks["misses"] == 0) | carried)).nonzero()[0]
        for row in rows[tracks["id"][rows] < 0]:
            tracks["id"][row] = self._next_id
            self._next_id += 1
        boxes = box.take(rows, 0)
        boxes[:, 6] = wrap_angle(boxes[:, 6])
        classes = list(self._labels)
        names = [classes[label] for label in tracks["label"][rows].tolist()]
        scores = tracks["score"][rows] if scored else None
        return Boxes(boxes, names, scores, tracks["rate"][rows, :2], tracks["id"][rows])


SHAPE = np.array([2.0, 2, 2, 2, 1])
MOST_DOUBT = 2.0
NEW_MISSES = 0


def _sizes(boxes: np.ndarray) -> np.ndarray:
    """(N, 7) what the errors in each value are measured by."""
    sizes = boxes.take([3, 3, 5, 3, 4, 5, 6], 1)
    sizes[:, :2] = np.sqrt(boxes[:, 3:4] * boxes[:, 4:5])
    sizes[:, 6] = 1
    return sizes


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
