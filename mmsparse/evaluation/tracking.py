"""Scores tracks against labels that have ids."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from mmsparse.evaluation.matching import iou_3d
from mmsparse.evaluation.tracking_counts import Counts, Frame, count, summarise
from mmsparse.io import Boxes
from mmsparse.utils.checks import check_fraction


def evaluate_tracks(
    recordings: Iterable[tuple[Sequence[Boxes], Sequence[Boxes]]], iou_threshold: float = 0.25
) -> dict[str, dict[str, float]]:
    """Computes HOTA, MOTA and identity switches, with 3D IoU as the measure of overlap.

    Args:
        recordings: For each recording, the true boxes and the tracked boxes of its frames, in
            order. Every box needs an id, which counts within its class and recording.
        iou_threshold: The least overlap of a match, for all but HOTA and its two parts.

    Returns:
        For each class that either side has: `HOTA`, `DetA`, `AssA` and `MOTA` in percent, and the
        numbers of `switches`, of `missed` boxes and of `false` ones.

    Raises:
        ValueError: The two sides differ in length, or an id is missing or used twice in a frame.
    """
    check_fraction("iou_threshold", iou_threshold)
    counts: dict[str, list[Counts]] = defaultdict(list)
    for labels, tracks in recordings:
        if len(labels) != len(tracks):
            raise ValueError(
                f"there are {len(labels)} frames of labels and {len(tracks)} of tracks"
            )
        frames: dict[str, list[Frame]] = defaultdict(list)
        for index, (true, found) in enumerate(zip(labels, tracks, strict=True)):
            true_ids = checked_ids(true, f"frame {index} of the labels")
            found_ids = checked_ids(found, f"frame {index} of the tracks")
            overlaps = iou_table(true.boxes, found.boxes)
            for name in {*true.names, *found.names}:
                rows, columns = (np.array(side.names, str) == name for side in (true, found))
                own = Frame(true_ids[rows], found_ids[columns], overlaps[rows][:, columns])
                frames[name].append(own)
        for name, own_frames in frames.items():
            counts[name].append(count(own_frames, iou_threshold))
    return {name: summarise(counts[name]) for name in sorted(counts)}


def checked_ids(boxes: Boxes, where: str) -> np.ndarray:
    ids = np.full(len(boxes), -1) if boxes.ids is None else boxes.ids
    seen = set()
    for number, key in enumerate(zip(boxes.names, ids.tolist(), strict=True), 1):
        if key[1] < 0:
            raise ValueError(
                f"{where}: box {number} has no track id; give labels their ids in the labelling "
                "tool, and predict with --track"
            )
        if key in seen:
            raise ValueError(f"{where}: two boxes of {key[0]} have the id {key[1]}")
        seen.add(key)
    return ids


def iou_table(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(G, 7), (N, 7) -> (G, N) 3D IoU."""
    rows, columns = np.indices((len(first), len(second))).reshape(2, -1)
    return iou_3d(first[rows], second[columns]).reshape(len(first), len(second))
