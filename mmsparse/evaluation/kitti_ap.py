"""Average precision by the rules of KITTI's object benchmark."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmsparse.evaluation.matching import Pairs, iou_3d, iou_bev, match_greedily, overlapping_pairs
from mmsparse.io.kitti import KittiObjects

MIN_OVERLAP = {"Car": 0.7, "Pedestrian": 0.5, "Cyclist": 0.5}
NEIGHBOUR = {"Car": "Van", "Pedestrian": "Person_sitting"}
# Least height in pixels, most occlusion, most truncation.
DIFFICULTIES = {"easy": (40, 0, 0.15), "moderate": (25, 1, 0.3), "hard": (25, 2, 0.5)}
RECALL_STEPS = 40


def kitti_ap(labels: Sequence[KittiObjects], results: Sequence[KittiObjects]) -> dict[str, Any]:
    """Scores `results` against `labels`, frame for frame; laid out as `evaluate_kitti` says."""
    truths, detections = KittiObjects.concatenate(labels), KittiObjects.concatenate(results)
    truth_counts, detection_counts = list(map(len, labels)), list(map(len, results))

    def pairs_by(rows: Any, measure: Any) -> Pairs:
        return overlapping_pairs(
            rows(truths), truth_counts, rows(detections), detection_counts, measure
        )

    pairs_of = {
        "3d": pairs_by(_upright_boxes, iou_3d),
        "bev": pairs_by(_upright_boxes, iou_bev),
        "2d": pairs_by(_image_boxes, _iou_2d),
    }
    covers = pairs_by(_image_boxes, _share_of_detection)
    covers = covers.take(truths.types[covers.truth] == "DontCare")

    ap40: dict[str, dict] = {kind: {} for kind in pairs_of}
    ap11: dict[str, dict] = {kind: {} for kind in pairs_of}
    for kind, pairs in pairs_of.items():
        for name, min_overlap in MIN_OVERLAP.items():
            excused = np.zeros(len(detections), bool)
            if kind == "2d":
                excused[covers.detection[covers.overlap > min_overlap]] = True
            close = pairs.take(pairs.overlap > min_overlap)
            curves = 100 * np.array(
                [_precision(truths, detections, close, excused, name, d) for d in DIFFICULTIES]
            )
            ap40[kind][name] = curves[:, 1:].mean(1).tolist()
            ap11[kind][name] = curves[:, ::4].mean(1).tolist()
    return {
        "frames": len(labels),
        "difficulties": list(DIFFICULTIES),
        "min_overlap": dict(MIN_OVERLAP),
        "AP40": ap40,
        "AP11": ap11,
    }


def _precision(
    truths: KittiObjects,
    detections: KittiObjects,
    pairs: Pairs,  # those that overlap enough
    excused: np.ndarray,  # (N,) detections that are no false positives if left unmatched
    name: str,
    difficulty: str,
) -> np.ndarray:
    """The best precision from each of 41 recalls on."""
    min_height, max_occlusion, max_truncation = DIFFICULTIES[difficulty]
    # Boxes that take part without counting use up a partner, but are neither right nor wrong.
    truth_takes_part = np.isin(truths.types, [name, NEIGHBOUR.get(name, name)])
    truth_counts = (
        (truths.types == name)
        & (_heights(truths) >= min_height)
        & (truths.occlusion <= max_occlusion)
        & (truths.truncation <= max_truncation)
    )
    small = _heights(detections) < min_height
    detection_takes_part = (detections.types == name) | small
    detection_counts = detection_takes_part & ~small
    pairs = pairs.take(truth_takes_part[pairs.truth] & detection_takes_part[pairs.detection])
    scores = detections.scores

    def both_count(pairs: Pairs) -> np.ndarray:
        return truth_counts[pairs.truth] & detection_counts[pairs.detection]

    # First each truth takes its best-scoring detection, only to find the score at each recall.
    by_score = pairs.take(np.lexsort((-scores[pairs.detection], pairs.truth)))
    taken = match_greedily(by_score, np.ones((len(pairs.truth), 1), bool))[:, 0]
    hits = by_score.detection[taken & both_count(by_score)]
    thresholds = _thresholds(scores[hits], int(truth_counts.sum()))

    # Then, above each of those scores, its closest one, preferring those that count.
    closeness = pairs.overlap * detection_counts[pairs.detection]
    pairs = pairs.take(np.lexsort((-closeness, pairs.truth)))
    taken = match_greedily(pairs, scores[pairs.detection, None] >= thresholds)
    right = taken[both_count(pairs)].sum(0)
    liable = detection_counts & ~excused
    wrong = (scores[liable, None] >= thresholds).sum(0) - taken[liable[pairs.detection]].sum(0)

    precision = np.zeros(RECALL_STEPS + 1)
    precision[: len(thresholds)] = right / np.maximum(right + wrong, 1)
    return np.maximum.accumulate(precision[::-1])[::-1]


def _thresholds(hit_scores: np.ndarray, truths: int) -> np.ndarray:
    """The scores whose recalls come nearest to 0, 1/40, 2/40, ..., each used at most once."""
    thresholds, target = [], 0.0
    for found, score in enumerate(np.sort(hit_scores)[::-1].tolist(), 1):
        if found == len(hit_scores) or (found + 1) / truths - target >= target - found / truths:
            thresholds.append(score)
            target += 1 / RECALL_STEPS
    return np.array(thresholds)


def _heights(objects: KittiObjects) -> np.ndarray:
    return np.abs(objects.image_boxes[:, 3] - objects.image_boxes[:, 1])


def _upright_boxes(objects: KittiObjects) -> np.ndarray:
    """(N, 7) boxes in the camera frame, with its axes renamed so that z is up."""
    x, y, z = objects.positions.T
    return np.column_stack([x, z, -y, objects.sizes, -objects.rotation_y])


def _image_boxes(objects: KittiObjects) -> np.ndarray:
    return objects.image_boxes


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]).clip(0) * (boxes[:, 3] - boxes[:, 1]).clip(0)


def _common_area(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _area(np.hstack([np.maximum(a[:, :2], b[:, :2]), np.minimum(a[:, 2:], b[:, 2:])]))


def _iou_2d(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    common = _common_area(a, b)
    return common / (_area(a) + _area(b) - common).clip(1e-12)


def _share_of_detection(truths: np.ndarray, detections: np.ndarray) -> np.ndarray:
    return _common_area(truths, detections) / _area(detections).clip(1e-12)
