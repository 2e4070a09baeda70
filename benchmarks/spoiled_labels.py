"""Seeded rules that turn true tracks into what a detector might have found."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmsparse.io import Boxes


class Rule(NamedTuple):
    jitter: float  # metres in x and y; `spoil` gives the other values their shares
    drop: float  # the share of boxes that are lost
    clutter: float  # false boxes a frame, each seen once
    flip: float  # the share that point backwards
    margin: float  # of true boxes' mean score over false ones', in standard deviations
    ghosts: float = 0  # false objects that appear a frame, and flicker for about a second
    fading: bool = False  # far boxes are weaker, worse and more often lost, and errors last


RULES = {
    "light": Rule(jitter=0.1, drop=0.1, clutter=1, flip=0, margin=2),
    "heavy": Rule(jitter=0.25, drop=0.25, clutter=3, flip=0.1, margin=0),
    "detector": Rule(0.08, drop=0.1, clutter=2, flip=0.05, margin=3, ghosts=0.25, fading=True),
}


def spoil(frames: Sequence[Boxes], rule: Rule, rng: np.random.Generator) -> list[Boxes]:
    everything = [(box, name) for f in frames for box, name in zip(f.boxes, f.names, strict=True)]

    def stray() -> tuple[np.ndarray, str]:
        box, name = everything[rng.integers(len(everything))]
        return box + rng.normal(size=7) * [6, 6, 0.1, 0, 0, 0, 0.5], name

    # What is wrong with each object: its seven values, then its score.
    errors: dict[int, np.ndarray] = defaultdict(lambda: rng.normal(size=8))
    memory = 0.6 if rule.fading else 0
    spread = rule.jitter * np.array([1, 1, 1 / 2, 1 / 3, 1 / 3, 1 / 3, 1 / 2])

    def seen(box: np.ndarray, key: int, doubt: float, score: float) -> tuple[np.ndarray, float]:
        error = errors[key] = memory * errors[key] + (1 - memory**2) ** 0.5 * rng.normal(size=8)
        change = error[:7] * spread * doubt
        box = np.r_[box[:3] + change[:3], box[3:6] * np.exp(change[3:6]), box[6] + change[6]]
        box[6] += np.pi * (rng.random() < rule.flip)
        return box, score + error[7]

    ghosts: dict[int, tuple[np.ndarray, str]] = {}
    keys, spoiled = itertools.count(-1, -1), []
    for before, frame in itertools.pairwise([frames[0], *frames]):
        assert frame.ids is not None
        rows = []
        for box, name, key in zip(frame.boxes, frame.names, frame.ids.tolist(), strict=True):
            doubt = 0.4 + np.hypot(*box[:2]) / 40 if rule.fading else 1
            found, score = seen(box, key, doubt, rule.margin * (2 - doubt))
            faintness = np.exp(rule.margin - score - 1) if rule.fading else 1
            if rng.random() > min(rule.drop * faintness, 0.7):
                rows.append((found, score, name))
        ghosts = {key: ghost for key, ghost in ghosts.items() if rng.random() < 0.9}
        ghosts |= {next(keys): stray() for _ in range(rng.poisson(rule.ghosts))}
        drift = _common_motion(before, frame)
        for key, (box, name) in ghosts.items():
            box[:2] += drift
            if rng.random() < 0.6:
                rows.append((*seen(box, key, 2, 0.5), name))
        for box, name in (stray() for _ in range(rng.poisson(rule.clutter))):
            rows.append((box, rng.normal(), name))
        rows = [rows[index] for index in rng.permutation(len(rows))]
        boxes, scores, names = zip(*rows, strict=True) if rows else ((), (), ())
        spoiled.append(Boxes(np.array(boxes), names, np.array(scores)))
    return spoiled


def _common_motion(before: Boxes, after: Boxes) -> np.ndarray:
    assert before.ids is not None and after.ids is not None
    _, old, new = np.intersect1d(before.ids, after.ids, return_indices=True)
    return np.median(after.boxes[new, :2] - before.boxes[old, :2], 0) if len(old) else np.zeros(2)
