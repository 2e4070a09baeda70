"""Where tracked boxes are, and how they move, in the frame of the latest cloud."""

import numpy as np

from mmsparse.tracking.learning import NoiseLevels

# Variances for x, y, z, dx, dy, dz and yaw. The first two are guesses, which NoiseLevels corrects.
# Lengths are in the box's sizes (see _scales), rates in the typical speed, and angles in radians.
NOISE = np.array([0.035, 0.035, 0.04, 0.05, 0.05, 0.05, 0.06]) ** 2  # of a detection
AGILITY = np.array([0.07, 0.07, 0.015, 0, 0, 0, 0.15]) ** 2  # what a rate gains in a second
FIRST_RATE = np.array([1, 1, 0.03, 0, 0, 0, 0.2]) ** 2  # of a new track
SLACK = np.array([0.05, 0.05, 0.1, 0.1, 0.1, 0.1, 0.2]) ** 2  # see _tolerance
SIZE_DRIFT = np.array([0, 0, 0, 0.1, 0.1, 0.1, 0])  # a second, in variances of a detection
SWAY = 0.04**2  # what the rate of turn gains in a second, for a sensor without poses
VELOCITY_NOISE = 0.1**2  # of a detector's own velocities

# Detectors make large errors now and then, so residuals follow Student's distribution: x and y
# together with 6 degrees of freedom, and the others each with 3. A wrong yaw counts half.
_GROUPS = np.eye(6).take([0, 0, 1, 2, 3, 4, 5], 0) / [6, 3, 3, 3, 3, 3]
_WEIGHTS = np.array([4.0, 2, 2, 2, 2, 1])


class BoxFilters:
    """Kalman filters of T boxes. Each of a box's seven values has its own, with its rate.

    Yaw is filtered modulo a half turn, as a box that points backwards is the same box.
    """

    def __init__(self) -> None:
        self.labels = np.zeros(0, int)
        self._levels = NoiseLevels()
        self._set(np.zeros((8, 0, 7)))

    def _set(self, state: np.ndarray) -> None:
        """One array holds all, so that adding and dropping tracks takes a single call."""
        self._state = state
        self.boxes, self.rates, self._variance, self._covariance = state[:4]
        # The surprise is the last residual in standard deviations, or 0 after a miss.
        self._rate_variance, self._surprise, self._noise, self._scale = state[4:]

    def keep(self, rows: list[int]) -> None:
        self.labels = self.labels.take(rows)
        self._set(self._state.take(rows, 1))

    def add(self, boxes: np.ndarray, labels: np.ndarray, rates: np.ndarray, speed: float) -> None:
        """Starts a filter for each of (N, 7) boxes, with (N, 2) guesses of their velocities."""
        first = len(self.labels)
        self.labels = np.concatenate([self.labels, labels])
        self._set(np.concatenate([self._state, np.zeros((8, len(boxes), 7))], 1))
        self.boxes[first:], self.rates[first:, :2] = boxes, rates
        self._variance[first:] = self._levels.factors(labels)[0] * NOISE * _scales(boxes)
        self._rate_variance[first:] = FIRST_RATE * _rate_scales(speed)

    def move(self, matrix: np.ndarray) -> None:
        """Goes into another frame, by a rigid (4, 4) matrix."""
        boxes, turn = self.boxes, matrix[:3, :3].T
        boxes[:, :3] = boxes[:, :3] @ turn + matrix[:3, 3]
        self.rates[:, :3] = self.rates[:, :3] @ turn
        boxes[:, 6] += np.arctan2(matrix[1, 0], matrix[0, 0])

    def predict(self, step: float, speed: float, reach: float) -> None:
        """Goes `step` seconds on. Turns of the sensor may sway the boxes up to `reach` from it."""
        noise, agility = self._levels.factors(self.labels)
        self._scale[:] = _scales(self.boxes)
        self._noise[:] = noise * NOISE * self._scale
        sway = np.zeros(self.boxes.shape)  # along x it grows with y, and along y with x
        sway[:, :2] = SWAY * np.minimum(np.square(self.boxes[:, 1::-1]), reach**2)
        gained = agility * (AGILITY * _rate_scales(speed) + sway) * step
        self.boxes += self.rates * step
        spread = 2 * self._covariance + step * (self._rate_variance + gained / 3)
        self._variance += step * (spread + self._noise * SIZE_DRIFT)
        self._covariance += step * (self._rate_variance + gained / 2)
        self._rate_variance += gained

    def _tolerance(self) -> np.ndarray:
        """(T, 7) the variances of the next detections, with room for what the filters overlook."""
        return self._variance + self._noise + SLACK * self._scale

    def costs(
        self, boxes: np.ndarray, labels: np.ndarray, length: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The pairs of a filter and a near box of its class: rows, columns and costs.

        A cost is minus the log of the box's likelihood, for a square with sides of `length`.
        """
        variance = self._tolerance()
        x, y = (boxes[:, axis] - self.boxes[:, axis, None] for axis in (0, 1))
        area = np.sqrt(variance[:, 0] * variance[:, 1])
        near = x * x + y * y < 200 * area[:, None]
        rows, columns = (near & (labels == self.labels[:, None])).nonzero()
        residuals = _residuals(boxes.take(columns, 0), self.boxes.take(rows, 0))
        misfit = np.log1p((np.square(residuals) / variance.take(rows, 0)) @ _GROUPS) @ _WEIGHTS
        return rows, columns, misfit + np.log(area / length**2).take(rows)

    def correct(self, rows: np.ndarray, boxes: np.ndarray, settled: list[int]) -> None:
        """Takes in the (N, 7) boxes of `rows`. The `settled` rows also teach the noise levels."""
        measured, weight = self.boxes.copy(), np.zeros((len(self.boxes), 1))
        measured[rows], weight[rows] = boxes, 1
        residual, weight = _residuals(measured, self.boxes), weight / (self._variance + self._noise)
        surprise = residual * np.sqrt(weight)
        self._levels.learn(
            self.labels.take(settled), self._surprise.take(settled, 0), surprise.take(settled, 0)
        )
        self._surprise[:] = surprise
        # An outlier pulls no harder than a box at the edge of what was expected.
        weight /= np.maximum(np.abs(residual) / (2 * np.sqrt(self._tolerance())), 1)
        box, rate = (self.boxes, self._variance), (self.rates, self._rate_variance)
        self._observe(*box, *rate, residual, weight)

    def correct_velocities(self, velocities: np.ndarray, speed: float) -> None:
        """Takes in (T, 2) velocities, with NaN for unknown."""
        measured = np.full(self.rates.shape, np.nan)
        measured[:, :2] = velocities
        weight = ~np.isnan(measured) / (self._rate_variance + VELOCITY_NOISE * speed**2)
        box, rate = (self.boxes, self._variance), (self.rates, self._rate_variance)
        self._observe(*rate, *box, np.nan_to_num(measured - self.rates), weight)

    def _observe(
        self,
        seen: np.ndarray,
        variance: np.ndarray,
        other: np.ndarray,
        other_variance: np.ndarray,
        residual: np.ndarray,
        weight: np.ndarray,  # one over the residual's variance, or 0 where nothing was measured
    ) -> None:
        gain, other_gain = variance * weight, self._covariance * weight
        seen += gain * residual
        other += other_gain * residual
        other_variance -= other_gain * self._covariance
        self._covariance -= gain * self._covariance
        variance -= gain * variance

    def are_placed(self) -> list[bool]:
        """Whether each box's place is known to well within its footprint."""
        doubt = self._variance[:, 0] + self._variance[:, 1]
        return (doubt < 0.4**2 * self.boxes[:, 3] * self.boxes[:, 4]).tolist()


def _residuals(boxes: np.ndarray, expected: np.ndarray) -> np.ndarray:
    difference = boxes - expected
    difference[:, 6] = (difference[:, 6] + np.pi / 2) % np.pi - np.pi / 2
    return difference


def _scales(boxes: np.ndarray) -> np.ndarray:
    """(N, 7) the squares of the sizes that errors grow with: for x and y, the longest side."""
    sizes = boxes.take([3, 3, 5, 3, 4, 5, 6], 1)
    sizes[:, 0] = sizes[:, 1] = np.maximum(np.maximum(boxes[:, 3], boxes[:, 4]), boxes[:, 5])
    sizes[:, 6] = 1
    return np.square(sizes)


def _rate_scales(speed: float) -> np.ndarray:
    return np.array([speed**2] * 6 + [1.0])
