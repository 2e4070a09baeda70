"""Fusing the boxes that a detector finds in several copies of one cloud."""

from collections.abc import Sequence

import numpy as np

from mmsparse.utils.boxes import bev_iou, wrap_angle

Found = dict[str, np.ndarray]  # boxes (K, 7), scores, labels and perhaps velocities (K, 2)

SAME_OBJECT = 0.25  # the IoU from above, beyond which two copies' boxes of a class are fused


def group_boxes(copies: Sequence[Found]) -> tuple[Found, np.ndarray]:
    """Each box, from the best down, takes the free one of each other copy that overlaps it most.

    Args:
        copies: What was found in each, in the cloud's own frame.

    Returns:
        All their boxes together, and for each of K objects its (K, copies) rows there, or -1.
    """
    found = {key: np.concatenate([one[key] for one in copies]) for key in copies[0]}
    source = np.repeat(np.arange(len(copies)), [len(one["labels"]) for one in copies])
    boxes, labels = found["boxes"], found["labels"]
    free, groups = np.ones(len(source), bool), []
    for best in np.argsort(-found["scores"], kind="stable"):
        if not free[best]:
            continue
        others = np.flatnonzero(free & (labels == labels[best]) & (source != source[best]))
        overlaps = bev_iou(boxes[best, None], boxes[others])[0]
        near = others[np.argsort(-overlaps, kind="stable")[: (overlaps > SAME_OBJECT).sum()]]
        rows = np.r_[best, near]
        voters, first = np.unique(source[rows], return_index=True)
        groups.append(np.full(len(copies), -1))
        groups[-1][voters], free[rows[first]] = rows[first], False
    return found, np.array(groups, np.int64).reshape(-1, len(copies))


def fuse_groups(found: Found, groups: np.ndarray) -> Found:
    """The mean box of each of the `groups` of `group_boxes`, by score, and the scores' sum."""
    scores = np.where(groups >= 0, found["scores"][groups], 0)
    shares = scores / scores.sum(1, keepdims=True)
    best = np.take_along_axis(groups, scores.argmax(1)[:, None], 1)[:, 0]
    fused = {
        key: (found[key][groups] * shares[..., None]).sum(1)
        for key in found.keys() & {"boxes", "velocities"}
    }
    # A box and its half turn have one footprint. The copies vote on which way it points.
    yaws = found["boxes"][:, 6]
    turns = yaws[groups] - yaws[best, None]
    backwards = (shares * np.sign(np.cos(turns))).sum(1) < 0
    turn = (shares * wrap_angle(2 * turns)).sum(1) / 2
    fused["boxes"][:, 6] = wrap_angle(yaws[best] + turn + np.pi * backwards)
    return fused | {"scores": scores.sum(1), "labels": found["labels"][best]}
