"""A cloud joined with the sweeps before it. Training and prediction share this."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mmsparse.io import PointCloud
from mmsparse.io.poses import SECOND

AGE = "sweep_age"  # the field of how many seconds before the cloud a point was taken
MAX_SWEEPS = 100
MAX_AGE = 2 * SECOND  # a sweep from before a longer pause shows another scene


class Sweep(NamedTuple):
    read: Callable[[], PointCloud]
    time: int  # nanoseconds
    pose: np.ndarray | None  # None, for all sweeps, where the sensor stands still


def is_recent(time: int, now: int) -> bool:
    return 0 < now - time <= MAX_AGE


def joined(now: Sweep, earlier: Sequence[Sweep]) -> PointCloud:
    """The points of `now`, then the others in its frame, with the fields that all have and AGE."""
    sweeps = [now, *earlier]
    clouds = [sweep.read() for sweep in sweeps]
    places = [cloud.xyz for cloud in clouds]
    for index, sweep in enumerate(earlier, 1):
        if now.pose is not None and sweep.pose is not None:
            move = np.linalg.solve(now.pose, sweep.pose)
            places[index] = places[index] @ move[:3, :3].T + move[:3, 3]
    filled = [cloud for cloud in clouds if len(cloud)] or clouds  # an empty one may name no fields
    shared = (name for name in filled[0].fields if all(name in one.fields for one in filled))
    fields = {name: np.concatenate([cloud.fields[name] for cloud in filled]) for name in shared}
    ages = np.array([(now.time - sweep.time) / SECOND for sweep in sweeps], np.float32)
    fields[AGE] = ages.repeat(list(map(len, clouds)))
    return PointCloud(np.concatenate(places), fields, np.ones(len(fields[AGE]), bool))
