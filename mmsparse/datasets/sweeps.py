"""A cloud joined with the sweeps before it. Training and prediction share this."""

from collections.abc import Sequence

import numpy as np

from mmsparse.io import PointCloud
from mmsparse.io.poses import SECOND

AGE = "sweep_age"  # the field of how many seconds before the cloud a point was taken
MAX_SWEEPS = 100
MAX_AGE = 2 * SECOND  # a sweep from before a longer pause shows another scene


def is_recent(time: int, now: int) -> bool:
    return 0 < now - time <= MAX_AGE


def join_sweeps(
    clouds: Sequence[PointCloud],
    stamps: Sequence[int],
    poses: Sequence[np.ndarray | None] | None = None,
) -> PointCloud:
    """Moves earlier clouds into the frame of the first, for a model that takes sweeps.

    Args:
        clouds: The cloud, and then the sweeps before it.
        stamps: The time of each, in nanoseconds.
        poses: For each, the (4, 4) matrix to the world. None is a sensor that stands still.

    Returns:
        All their points, with the fields that all have, and `sweep_age` in seconds.
    """
    poses = [None] * len(clouds) if poses is None else poses
    if not len(clouds) == len(stamps) == len(poses) > 0:
        raise ValueError("give one or more clouds, and a stamp and a pose for each")
    if len({pose is None for pose in poses}) > 1:
        raise ValueError("give a pose for every sweep, or for none")
    places = [cloud.xyz for cloud in clouds]
    for index, pose in enumerate(poses[1:], 1):
        if poses[0] is not None and pose is not None:
            move = np.linalg.solve(poses[0], pose)
            places[index] = places[index] @ move[:3, :3].T + move[:3, 3]
    filled = [cloud for cloud in clouds if len(cloud)] or clouds  # an empty one may name no fields
    shared = (name for name in filled[0].fields if all(name in one.fields for one in filled))
    fields = {name: np.concatenate([cloud.fields[name] for cloud in filled]) for name in shared}
    ages = np.array([(stamps[0] - stamp) / SECOND for stamp in stamps], np.float32)
    fields[AGE] = ages.repeat(list(map(len, clouds)))
    return PointCloud(np.concatenate(places), fields, np.ones(len(fields[AGE]), bool))
