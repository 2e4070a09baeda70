"""HOTA and CLEAR's counts for one class of one recording, by TrackEval's definitions."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmsparse.utils.assignment import best_pairs

THRESHOLDS = np.arange(1, 20) / 20  # the overlaps that HOTA is averaged over
_EPSILON = np.finfo(float).eps


class Frame(NamedTuple):
    true_ids: np.ndarray  # (G,)
    found_ids: np.ndarray  # (N,)
    overlaps: np.ndarray  # (G, N)


class Counts(NamedTuple):
    """Those of several recordings add up."""

    true: int
    found: int
    matches: int  # CLEAR's
    switches: int
    hota_matches: np.ndarray  # for each threshold
    association: np.ndarray  # the sum over those matches of how well their two tracks agree


def count(frames: Sequence[Frame], iou_threshold: float) -> Counts:
    return Counts(
        sum(len(frame.true_ids) for frame in frames),
        sum(len(frame.found_ids) for frame in frames),
        *_count_clear(frames, iou_threshold),
        *_count_hota(frames),
    )


def summarise(recordings: Sequence[Counts]) -> dict[str, float]:
    total = Counts._make(map(sum, zip(*recordings, strict=True)))
    detection = total.hota_matches / np.maximum(total.true + total.found - total.hota_matches, 1)
    association = total.association / np.maximum(total.hota_matches, 1)
    false = total.found - total.matches
    return {
        "HOTA": 100 * float(np.sqrt(detection * association).mean()),
        "DetA": 100 * float(detection.mean()),
        "AssA": 100 * float(association.mean()),
        "MOTA": 100 * (total.matches - false - total.switches) / max(total.true, 1),
        "switches": total.switches,
        "missed": total.true - total.matches,
        "false": false,
    }


def _count_clear(frames: Sequence[Frame], iou_threshold: float) -> tuple[int, int]:
    matches = switches = 0
    latest: dict[int, int] = {}  # for each true id, the id that it last matched
    previous: dict[int, int] = {}  # the same, in the frame before alone
    for true_ids, found_ids, overlaps in frames:
        if not overlaps.size:
            continue
        kept = np.array([previous.get(key, -1) for key in true_ids.tolist()])[:, None] == found_ids
        gains = (1000 * kept + overlaps) * (overlaps >= iou_threshold - _EPSILON)
        rows, columns = best_pairs(gains)
        previous = dict(zip(true_ids[rows].tolist(), found_ids[columns].tolist(), strict=True))
        matches += len(previous)
        switches += sum(latest.get(key, found) != found for key, found in previous.items())
        latest |= previous
    return matches, switches


def _count_hota(frames: Sequence[Frame]) -> tuple[np.ndarray, np.ndarray]:
    true_lengths = Counter(key for frame in frames for key in frame.true_ids.tolist())
    found_lengths = Counter(key for frame in frames for key in frame.found_ids.tolist())

    def agreement(pair: tuple[int, int], shared: Any) -> Any:
        """The IoU in time of a true and a found track, which share so many frames."""
        return shared / (true_lengths[pair[0]] + found_lengths[pair[1]] - shared)

    # A first pass finds which tracks belong together, and the second matches boxes by that.
    shares: dict[tuple[int, int], float] = defaultdict(float)
    for frame in frames:
        overlaps = frame.overlaps
        rows, columns = overlaps.nonzero()
        rivals = overlaps.sum(1)[rows] + overlaps.sum(0)[columns] - overlaps[rows, columns]
        for pair, share in zip(
            _ids(frame, rows, columns), overlaps[rows, columns] / rivals, strict=True
        ):
            shares[pair] += share
    matched: dict[tuple[int, int], list[float]] = defaultdict(list)
    for frame in frames:
        gains = frame.overlaps.copy()
        rows, columns = gains.nonzero()
        gains[rows, columns] *= [agreement(p, shares[p]) for p in _ids(frame, rows, columns)]
        rows, columns = best_pairs(gains)
        for pair, overlap in zip(
            _ids(frame, rows, columns), frame.overlaps[rows, columns], strict=True
        ):
            matched[pair].append(overlap)

    matches, association = np.zeros((2, len(THRESHOLDS)))
    for pair, values in matched.items():
        shared = (np.array(values)[:, None] >= THRESHOLDS - _EPSILON).sum(0)
        matches += shared
        association += shared * agreement(pair, shared)
    return matches, association


def _ids(frame: Frame, rows: np.ndarray, columns: np.ndarray) -> Iterator[tuple[int, int]]:
    return zip(frame.true_ids[rows].tolist(), frame.found_ids[columns].tolist(), strict=True)
