"""Overlaps and greedy matching for all frames at once, on flat arrays in frame order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mmsparse.utils.boxes import bev_iou

PAIRS_AT_ONCE = 1 << 18


class Pairs(NamedTuple):
    """True and detected boxes of the same frame that overlap."""

    frame: np.ndarray
    truth: np.ndarray
    detection: np.ndarray
    overlap: np.ndarray

    def take(self, rows: np.ndarray) -> "Pairs":
        return Pairs(*(column[rows] for column in self))


def overlapping_pairs(
    truths: np.ndarray,  # (G, C), frame after frame
    truth_counts: Sequence[int],  # for each frame
    detections: np.ndarray,  # (N, C)
    detection_counts: Sequence[int],
    measure: Callable[[np.ndarray, np.ndarray], np.ndarray],  # of truths and detections, row by row
) -> Pairs:
    """The pairs with a positive measure, sorted by truth and then by detection."""
    counts = np.asarray(detection_counts)
    frame = np.repeat(np.arange(len(counts)), truth_counts)
    partners, first_partner = counts[frame], (counts.cumsum() - counts)[frame]
    ends = partners.cumsum()
    total = int(partners.sum())
    found = []
    for start in range(0, max(total, 1), PAIRS_AT_ONCE):
        pair = np.arange(start, min(start + PAIRS_AT_ONCE, total))
        truth = np.searchsorted(ends, pair, side="right")
        detection = first_partner[truth] + pair - (ends - partners)[truth]
        overlap = measure(truths.take(truth, 0), detections.take(detection, 0))
        found.append(Pairs(frame[truth], truth, detection, overlap).take(overlap > 0))
    return Pairs(*map(np.concatenate, zip(*found, strict=True)))


def match_greedily(pairs: Pairs, available: np.ndarray) -> np.ndarray:
    """Walks each frame's pairs in order, and takes those whose two boxes are both still free.

    `pairs` (M) are sorted by frame. `available` (M, T) says which of them exist in each of T
    separate walks, and the result (M, T) which were taken.
    """
    taken = np.zeros_like(available)
    truth, detection = (np.unique(i, return_inverse=True)[1] for i in pairs[1:3])
    truth_free, detection_free = np.ones_like(available), np.ones_like(available)
    # Frames share no box, so step k handles the k-th pair of all of them together.
    step = np.arange(len(truth)) - np.searchsorted(pairs.frame, pairs.frame)
    for rows in np.split(np.argsort(step), np.bincount(step).cumsum()[:-1]):
        t, d = truth[rows], detection[rows]
        taken[rows] = now = available[rows] & truth_free[t] & detection_free[d]
        truth_free[t] &= ~now
        detection_free[d] &= ~now
    return taken


def iou_bev(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(N, 7), (N, 7) -> (N,). Boxes without a positive size overlap nothing."""
    return bev_iou(a, b, aligned=True)


def iou_3d(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(N, 7), (N, 7) -> (N,)."""
    iou, area_a, area_b = iou_bev(a, b), a[:, 3] * a[:, 4], b[:, 3] * b[:, 4]
    height = np.minimum(a[:, 2] + a[:, 5], b[:, 2] + b[:, 5]) - np.maximum(a[:, 2], b[:, 2])
    common = iou * (area_a + area_b) / (1 + iou) * height.clip(0)
    return common / (area_a * a[:, 5] + area_b * b[:, 5] - common).clip(1e-12)
