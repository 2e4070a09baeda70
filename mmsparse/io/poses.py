"""A pose is a 4 x 4 matrix from a cloud's coordinates to the world's. A stamp is in nanoseconds."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

SECOND = 10**9
MOST_EXTRAPOLATED = SECOND // 2  # past either end of a trajectory
STILL = "none"  # the choice of poses for a sensor that does not move

PoseAt = Callable[[int], np.ndarray | None]  # None for a stamp that the poses do not reach


def pose_of(values: Any) -> np.ndarray:
    """From x, y, z, qx, qy, qz, qw."""
    x, y, z, w = np.divide(values[3:], np.linalg.norm(values[3:]))
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    pose = np.eye(4)
    pose[:3, :3] += 2 * w * cross + 2 * cross @ cross
    pose[:3, 3] = values[:3]
    return pose


def values_of(pose: np.ndarray) -> np.ndarray:
    """x, y, z, qx, qy, qz, qw, with qw not negative."""
    turn, products = pose[:3, :3], np.empty((4, 4))  # of the quaternion's parts, times four
    products[:3, :3] = turn + turn.T + (1 - turn.trace()) * np.eye(3)
    products[3, :3] = products[:3, 3] = (turn - turn.T)[[2, 0, 1], [1, 2, 0]]
    products[3, 3] = 1 + turn.trace()
    quaternion = products[products.diagonal().argmax()]
    return np.r_[pose[:3, 3], quaternion / np.copysign(np.linalg.norm(quaternion), quaternion[3])]


def seconds_text(stamp: int) -> str:
    """With all nine decimals, which a float would not hold."""
    return f"{Decimal(int(stamp)).scaleb(-9):f}"


def no_pose(cloud: object, source: object) -> ValueError:
    return ValueError(
        f"{cloud}: its stamp is outside the time of the poses from {source}. If they go by "
        f"another clock, give --poses a file of poses, or {STILL}"
    )


class Trajectory:
    """Poses between samples: (N,) stamps in any order, and (N, 7) rows as `pose_of` takes them."""

    def __init__(self, stamps: Any, values: Any) -> None:
        self.stamps, first = np.unique(np.asarray(stamps, np.int64), return_index=True)
        self._values = np.reshape(values, (-1, 7))[first]
        self._values[:, 3:] /= np.linalg.norm(self._values[:, 3:], axis=1, keepdims=True)
        self.moves = bool((self._values != self._values[0]).any())

    def at(self, stamp: int) -> np.ndarray | None:
        """None well outside the samples' time, unless they never change."""
        stamps = self.stamps
        if not self.moves:
            return pose_of(self._values[0])
        if not stamps[0] - MOST_EXTRAPOLATED <= stamp <= stamps[-1] + MOST_EXTRAPOLATED:
            return None
        after = int(np.searchsorted(stamps, stamp))
        pair = [after - 1, after]
        # Outside, samples as far apart as the step beyond them keep their noise from growing.
        if after == 0:
            pair = [0, np.searchsorted(stamps, 2 * stamps[0] - stamp).clip(1, len(stamps) - 1)]
        elif after == len(stamps):
            pair = [np.searchsorted(stamps, 2 * stamps[-1] - stamp).clip(1, after - 1) - 1, -1]
        (start, end), (first, second) = stamps[pair].tolist(), self._values[pair]
        share = (stamp - start) / (end - start)
        place = first[:3] + share * (second[:3] - first[:3])
        return pose_of(np.r_[place, _turned(first[3:], second[3:], share)])


def _turned(first: np.ndarray, second: np.ndarray, share: float) -> np.ndarray:
    """A quaternion, not of unit length, at an even rate on the short way between two."""
    cosine = first @ second
    angle = np.arccos(min(abs(cosine), 1)) / np.pi
    one, other = ((part * np.sinc(part * angle)) for part in (1 - share, share))
    return one * first + np.copysign(1, cosine) * other * second
