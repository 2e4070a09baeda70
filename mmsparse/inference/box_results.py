"""The boxes that `predict` keeps of a prediction, and the files of them that it writes."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.inference.prediction import Prediction
from mmsparse.inference.results import Results
from mmsparse.inference.sources import Source
from mmsparse.io import Boxes, write_boxes
from mmsparse.io.poses import SECOND
from mmsparse.tracking import Tracker
from mmsparse.utils.checks import check_fraction

MIN_SCORE = 0.3


class BoxFinder:
    """Gives a prediction's confident boxes or, if it `tracks`, the confident tracks.

    It then needs the clouds in order. No two tracks of a run share an id.
    """

    def __init__(self, min_score: float | None, tracks: bool) -> None:
        self._min_score = check_fraction(
            "--min-score", MIN_SCORE if min_score is None else min_score
        )
        self.tracks, self._tracker = tracks, Tracker()
        self._last: tuple[Path, int] | None = None  # the sequence, and the time in it
        self._first_id = self._free_id = 0

    def number_from(self, first_id: int) -> None:
        """Leaves the ids below this to others. Call it before the first cloud."""
        self._free_id = first_id

    def __call__(self, source: Source, found: Prediction) -> Boxes:
        if not self.tracks:
            return found.from_score(self._min_score).to_boxes()
        # Weak boxes carry a track through the frames in which its object is hard to see.
        tracks = self._tracked(source, found.to_boxes())
        return tracks[np.asarray(tracks.scores) >= self._min_score]

    def _tracked(self, source: Source, boxes: Boxes) -> Boxes:
        sequence, time = self._last or (None, 0)
        if sequence == source.sequence and source.time <= time:
            warnings.warn(
                f"{sequence}: tracks begin anew where a stamp is not after the one before",
                stacklevel=1,
            )
        if sequence != source.sequence or source.time <= time:
            self._tracker, self._first_id = Tracker(), self._free_id
        self._last = source.sequence, source.time
        tracks = self._tracker.update(boxes, source.time / SECOND, source.pose)
        assert tracks.ids is not None
        ids = tracks.ids + self._first_id
        self._free_id = max(self._free_id, int(ids.max(initial=-1)) + 1)
        return replace(tracks, ids=ids)


class BoxResults(Results):
    """A file of boxes for each cloud."""

    def __init__(
        self, find: BoxFinder, box_format: str | None, point_range: Sequence[float] | None
    ) -> None:
        self._find, self.in_order, self._point_range = find, find.tracks, point_range
        self._suffix = ".txt" if box_format == "kitti" else ".json"
        if find.tracks and box_format == "kitti":
            raise ValueError("KITTI's lines have no place for the ids of --track; use JSON")

    def suffix(self, cloud: Path) -> str:
        return self._suffix

    def write(
        self, source: Source, path: Path, found: Prediction
    ) -> tuple[Counter[str], dict[str, Any]]:
        boxes = self._find(source, found)
        write_boxes(path, boxes, source.stamp, self._point_range)
        return Counter(boxes.names), {"boxes": boxes, "point_range": self._point_range}
