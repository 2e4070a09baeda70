"""The pose of each frame of a recording, from the recording itself or from a file."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmsparse.io.pose_files import lidar_poses, read_pose_table, trajectory_of
from mmsparse.io.poses import STILL
from mmsparse.io.recording import RecordedFrame, Recording


class RecordingPoses(NamedTuple):
    """Where the sensor of a recording was.

    Attributes:
        of: Gives a frame's (4, 4) matrix from its cloud to the world, or None for a frame more
            than half a second outside the poses' time.
        source: What they come from, in words.
    """

    of: Callable[[RecordedFrame], np.ndarray | None]
    source: str


def read_poses(recording: Recording, choice: str | None = None) -> RecordingPoses | None:
    """Reads the poses that go with a recording's clouds.

    Args:
        recording: The recording.
        choice: A file of poses, a topic of odometry, a frame of `/tf` that stands still, or "none".
            By default the recording's transforms, or else its one odometry.

    Returns:
        The poses, or None if there are none.

    Raises:
        ValueError: It is unclear which to take. The message lists the candidates.
    """
    from mmsparse.io.ros.ego_poses import EgoPoses

    if choice == STILL:
        return None
    if choice and (path := Path(choice).expanduser()).is_file():
        return RecordingPoses(_from_file(recording, path), str(path))
    of_frame: Any = functools.cache(
        functools.partial(EgoPoses(recording.bag).of_frame, choice=choice)
    )
    if (first := of_frame(next(iter(recording)).frame_id)) is None:
        return None

    def of(frame: RecordedFrame) -> np.ndarray | None:
        found = of_frame(frame.frame_id)
        return found[0](frame.stamp) if found and found[1] == first[1] else None

    return RecordingPoses(of, first[1])


def _from_file(recording: Recording, path: Path) -> Callable[[RecordedFrame], np.ndarray | None]:
    table = read_pose_table(path)
    poses = lidar_poses(table)
    if table.stamps:
        trajectory = trajectory_of(table)
        return lambda frame: trajectory.at(frame.stamp)
    if len(poses) != len(recording):
        raise ValueError(
            f"{path} has {len(poses):,} rows for the {len(recording):,} clouds of "
            f"{recording.path}: give it a row for each, or stamps"
        )
    return lambda frame: poses[frame.index]
