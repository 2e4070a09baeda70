"""What `mmsparse extract` does: a recording's every Nth frame, as a folder to label."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmsparse.datasets.folder.file_kinds import POSES, TIMES
from mmsparse.datasets.folder.timeline import SWEEPS_FOLDER
from mmsparse.datasets.sweeps import MAX_SWEEPS
from mmsparse.io import Recording, RecordingPoses, read_poses
from mmsparse.io.labelling import TOOLS
from mmsparse.io.pcd import write_cloud
from mmsparse.io.pose_files import pose_table_text, read_pose_table
from mmsparse.io.poses import STILL
from mmsparse.utils.checks import check_count
from mmsparse.utils.files import atomic_write
from mmsparse.utils.progress import track


def extract(
    recording: Recording,
    folder: Path,
    tool: str,
    classes: Sequence[str],
    every: int,
    sweeps: int,
    poses: str | None,
) -> str:
    """Takes the command's options, and gives a report. The table has a row for every frame."""
    check_count("--every", every, 1)
    check_count("--sweeps", sweeps, 0, MAX_SWEEPS)
    found = poses_to_keep(recording, poses, needed=sweeps > 0)
    files = [f"{recording.path_of(index).name}.pcd" for index in range(len(recording))]
    _check_folder(folder, files, recording)
    stamps, places, last = [], [], (len(recording) - 1) // every * every
    with TOOLS[tool](folder, classes) as labelling:
        for _, frame in zip(track(files, "Extracting"), recording, strict=False):
            stamps.append(frame.stamp)
            places += [found.of(frame)] if found else []
            if frame.index % every == 0:
                labelling.add(frame.name, frame.read())
            elif -frame.index % every <= sweeps and frame.index < last:
                write_cloud(folder / SWEEPS_FOLDER / files[frame.index], frame.read())
    table = write_timeline(folder, files, stamps, places)
    if found and (missed := sum(pose is None for pose in places)):
        warnings.warn(
            f"{missed:,} frames have no pose, as their stamps are outside the time of the poses "
            f"from {found.source}",
            stacklevel=1,
        )
    what = f"stamps, and poses from {found.source}" if found else "stamps"
    return (
        f"Wrote {last // every + 1:,} of the {len(recording):,} clouds on {recording.topic} to "
        f"{folder}. {table.name} has their {what}.\n{labelling.next_step}"
    )


def poses_to_keep(recording: Recording, choice: str | None, needed: bool) -> RecordingPoses | None:
    """Unclear ones are left out with a warning, unless they are chosen or `needed`."""
    try:
        found = read_poses(recording, choice)
    except ValueError as error:
        if needed or choice:
            raise
        warnings.warn(f"no poses are kept. {error}", stacklevel=1)
        return None
    if needed and not found and choice != STILL:
        raise ValueError(
            f"{recording.path} has no poses to join sweeps by: give --poses FILE, or --poses "
            f"{STILL} for a sensor that stands still"
        )
    return found


def _check_folder(folder: Path, files: list[str], recording: Recording) -> None:
    for table in filter(Path.exists, (folder / f"{stem}.csv" for stem in (POSES, TIMES))):
        if [Path(file).name for file in read_pose_table(table).files or ()] != files:
            raise FileExistsError(
                f"{table} is of another recording: choose another --out, such as "
                f"{folder / recording.name}"
            )


def write_timeline(
    folder: Path, files: Sequence[str], stamps: Sequence[int], poses: Sequence[np.ndarray | None]
) -> Path:
    """Writes the table of a folder's clouds, and gives its path. Either column may be empty."""
    path, data = folder / f"{POSES if poses else TIMES}.csv", pose_table_text(files, stamps, poses)
    if path.exists() and path.read_bytes() != data:
        raise FileExistsError(f"{path} is there with other values, and is kept: remove it first")
    with atomic_write(path) as file:
        file.write(data)
    return path
