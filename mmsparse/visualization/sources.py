"""The clouds that `show` is given: one file, the files of a folder, or a recording's frames."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path
from typing import NamedTuple

from mmsparse import io
from mmsparse.datasets.folder.file_kinds import holds_boxes, is_note, plain_stem
from mmsparse.datasets.folder.layout import Frame, find_layout, natural_order, report_left_out
from mmsparse.datasets.folder.timeline import stamps_of
from mmsparse.io.box_exports import shared_files_of
from mmsparse.io.prediction_record import PredictionRecord
from mmsparse.io.scene_folders import as_one_file
from mmsparse.visualization.nearby import files_near
from mmsparse.visualization.predictions import cloud_predicted, record_in

_WITHOUT_POINTS = (".json", ".label", ".labels")  # of the files that `predict` writes


@dataclass(frozen=True)
class Source:
    """One cloud, which is not read until it is wanted."""

    path: Path  # for a frame of a recording, what its file would be called
    title: str
    read: Callable[[], io.PointCloud]
    prediction: Path | None = None  # a file of its boxes or labels, that was given in its place
    paired: Frame | None = None  # with the label files that its folder's layout gives it
    below: Path = Path()  # its folder, under that which the clouds have in common
    has_namesake: bool = False  # in another of those folders
    stamp: int | None = None
    is_recorded: bool = False

    def folder_in(self, top: Path) -> Path:
        """Where its files are under `top`, which may repeat the clouds' own folders."""
        own = top / self.below
        return own if self.has_namesake or own.is_dir() else top

    def boxes_near(self) -> list[Path]:
        paired = self.paired.boxes if self.paired else []
        paired = paired or shared_files_of(self.path)
        return paired or list(filter(holds_boxes, self._near(io.BOX_SUFFIXES)))

    def labels_near(self) -> list[Path]:
        paired = self.paired.point_labels if self.paired else []
        return paired or list(filterfalse(holds_boxes, self._near(io.POINT_LABEL_SUFFIXES)))

    def _near(self, suffixes: Sequence[str]) -> list[Path]:
        return [] if self.is_recorded else files_near(self.path, suffixes)


class Sources(NamedTuple):
    name: str
    total: int
    pick: Callable[[range], Iterator[Source]]


def file_source(path: Path, bin_width: int | None) -> Source:
    """A prediction that holds no points stands for its cloud."""
    suffix = path.suffix.lower()
    cloud = cloud_predicted(path) if suffix in (*_WITHOUT_POINTS, ".txt") else None
    if cloud is None or cloud.suffix.lower() == suffix:
        return Source(path, as_one_file(path).name, partial(io.read_points, path, bin_width))
    if not cloud.is_file():
        raise FileNotFoundError(
            f"{path} was predicted for {cloud}, which is no file: show the cloud or its recording, "
            f"with --labels {path.parent}"
        )
    return replace(file_source(cloud, bin_width), prediction=path)


def recording_sources(path: Path, topic: str | None) -> Sources:
    recording = io.Recording(path, topic)

    def pick(indices: range) -> Iterator[Source]:
        for frame in islice(recording, indices.start, indices.stop, indices.step):
            file = frame.path.with_name(f"{frame.name}.pcd")
            yield Source(file, frame.name, frame.read, stamp=frame.stamp, is_recorded=True)

    return Sources(recording.name, len(recording), pick)


def folder_sources(folder: Path, bin_width: int | None) -> Sources:
    """In the order of their names. A folder that `predict` wrote to gives its predictions."""
    if (record := record_in(folder)) and (predictions := _predictions(folder, record)):
        frames: dict[Path, Frame | None] = dict.fromkeys(predictions)
    else:
        layout = find_layout(folder)
        unused = {path: why for path, why in layout.left_out.items() if not is_note(path)}
        report_left_out(layout.root, unused)
        frames = {frame.cloud: frame for frame in layout.frames}
    paths, stamps = list(frames), _stamps(list(frames))
    common = os.path.commonpath([as_one_file(path).parent for path in paths])
    stems = Counter(map(plain_stem, paths))

    def pick(indices: range) -> Iterator[Source]:
        for path in (paths[index] for index in indices):
            source, below = (
                file_source(path, bin_width),
                as_one_file(path).parent.relative_to(common),
            )
            has_namesake = stems[plain_stem(path)] > 1
            yield replace(
                source,
                title=(below / source.title).as_posix() if has_namesake else source.title,
                paired=frames[path],
                below=below,
                has_namesake=has_namesake,
                stamp=stamps.get(path),
            )

    return Sources(Path(os.path.abspath(folder)).name, len(paths), pick)


def _predictions(folder: Path, record: PredictionRecord) -> list[Path]:
    suffixes = *io.POINT_SUFFIXES, *_WITHOUT_POINTS
    files = [path for path in record.files() if path.suffix.lower() in suffixes and path.is_file()]
    clouds = {path: record.cloud_of(path) for path in files}
    edited = {path: "edited since predict wrote them" for path in files if not clouds[path]}
    report_left_out(Path(os.path.abspath(folder)), edited)
    # A list of classes is recorded as its own cloud.
    own = [path for path, cloud in clouds.items() if cloud not in (None, os.path.realpath(path))]
    return sorted(own, key=lambda path: natural_order(str(path)))


def _stamps(clouds: Sequence[Path]) -> dict[Path, int]:
    sequences = defaultdict(list)
    for cloud in clouds:
        sequences[cloud.parent, cloud.suffix].append(cloud)
    stamps: dict[Path, int] = {}
    for own in sequences.values():
        try:
            stamps.update(zip(own, stamps_of(own) or (), strict=False))
        except ValueError as error:
            warnings.warn(f"played without its times: {error}", stacklevel=2)
    return stamps
