"""A cloud with the boxes and point labels that go with it, as a scene."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from mmsparse import io
from mmsparse.datasets.folder.file_kinds import holds_boxes, plain_stem
from mmsparse.io.box_notes import BoxNotes, read_box_notes
from mmsparse.visualization.found_boxes import find_boxes, is_box_file
from mmsparse.visualization.found_labels import LabelFinder
from mmsparse.visualization.nearby import files_named, sources_named
from mmsparse.visualization.scene import Scene, make_scene
from mmsparse.visualization.sources import Source


@dataclass(frozen=True)
class Wanted:
    """The options of `show` that say what to draw with a cloud."""

    boxes: Path | None
    labels: Path | None
    field: str | None
    classes: Sequence[str] | None
    min_score: float
    alone: bool


class Annotated(NamedTuple):
    scene: Scene
    origins: list[str]  # what was used, in words
    lacking: dict[Path, str]  # the folders of `Wanted` that have no file for it, each with why


def annotate(source: Source, wanted: Wanted, max_points: int) -> Annotated:
    """Reads the cloud and all that goes with it."""
    cloud, lacking = source.read(), {}

    def files_of(given: Path | None, suffixes: Sequence[str], clouds: bool = False) -> list[Path]:
        if given is None or not given.is_dir():
            return [] if given is None else [given]
        folder = source.folder_in(given)
        files = files_named(source.path, [folder], suffixes)
        if clouds and not files:
            files = sources_named(source.path, folder)
        if not files:
            names = f"{plain_stem(source.path)} with any of {' '.join(dict.fromkeys(suffixes))}"
            lacking[given] = f"{folder}: has no file named {names}"
        return files

    box_files = files_of(wanted.boxes, io.BOX_SUFFIXES)
    # Where none looks like boxes, their reader says what is wrong.
    named_boxes = [list(filter(holds_boxes, box_files)) or box_files]
    suffixes = *io.POINT_LABEL_SUFFIXES, source.path.suffix, *io.BOX_SUFFIXES
    label_files = files_of(wanted.labels, suffixes, clouds=True)
    of_points = [p for p in label_files if p.suffix == source.path.suffix or not is_box_file(p)]
    if not of_points:
        named_boxes.append(label_files)
    predicted_labels = source.prediction
    if source.prediction and holds_boxes(source.prediction):
        predicted_labels, named_boxes = None, [[source.prediction], *named_boxes]

    near = [] if wanted.alone else source.boxes_near()
    boxes = find_boxes(source.path, named_boxes, near, wanted.min_score)
    notes = next((one for one in map(read_box_notes, reversed(boxes)) if any(one)), BoxNotes())
    if source.is_recorded and notes.stamp not in (None, source.stamp):
        raise ValueError(
            f"the boxes of {source.title} have the stamp {notes.stamp}, and the frame has "
            f"{source.stamp}: they were predicted for another recording or topic"
        )
    finder = LabelFinder(source, cloud, wanted.field, wanted.classes, search=not wanted.alone)
    points = finder.find(predicted_labels, of_points)
    labels, names, truth, _ = points or (None,) * 4

    origins = [f"{len(one):,} box{'es' * (len(one) != 1)} of {path}" for path, one in boxes.items()]
    scene = make_scene(
        cloud,
        list(boxes.values()),
        labels,
        names,
        source.title,
        truth=truth,
        point_range=notes.point_range,
        max_points=max_points,
    )
    scene = replace(scene, stamp=notes.stamp if source.stamp is None else source.stamp)
    return Annotated(scene, origins + ([points.origin] if points else []), lacking)
