"""What a tracker learns about its detector as it goes, in place of settings for each one."""

from bisect import bisect_right
from collections import defaultdict, deque

import numpy as np
from scipy.optimize import isotonic_regression

MEMORY = 50  # in residuals
LOWEST = np.array([0.02, 0.1])[:, None, None]  # the factors' limits
HIGHEST = 50


class NoiseLevels:
    """For each class, how exact its boxes are and how abruptly its objects move.

    Both are factors on a guess, and follow the filters' residuals. Those of a well-set filter have
    the size that it expects, and are independent. If they alternate in sign it trusts the boxes
    too much, and if they keep their sign it lags.
    """

    def __init__(self) -> None:
        self._factors = np.ones((2, 0, 7))  # of the detections' variance, and of the motion's
        self._counts: dict[int, int] = defaultdict(int)
        self._waiting: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def factors(self, labels: np.ndarray) -> np.ndarray:
        """(2, N, 7) for the detections and for the motion, of (N,) classes."""
        while self._factors.shape[1] <= max(labels.tolist(), default=-1):
            self._factors = np.concatenate([self._factors, np.ones((2, 1, 7))], 1)
        return self._factors.take(labels, 1)

    def learn(self, labels: np.ndarray, before: np.ndarray, now: np.ndarray) -> None:
        """From tracks' (N, 7) residuals in two frames running, in standard deviations."""
        self._waiting.append((labels, before, now))
        if len(self._waiting) < 4:  # for speed
            return
        labels, before, now = map(np.concatenate, zip(*self._waiting, strict=True))
        self._waiting.clear()
        before, now = np.tanh(before), np.tanh(now)  # outliers count little
        excess = now * now - 0.394  # its mean for a normal distribution
        lag = 2 * before * now
        lag[:, 3:6] = 0  # sizes have no motion to lag behind
        changes = np.array([excess - lag, excess + lag])
        for label in set(labels.tolist()):
            own = changes.compress(labels == label, 1)
            # Steps are long at first, and a crowd does not lengthen them without bound.
            inertia = min(4 + self._counts[label] / 4, MEMORY) + own.shape[1] / 2
            self._factors[:, label] *= np.exp(own.sum(1) / inertia)
            self._counts[label] += own.shape[1]
        self._factors = self._factors.clip(LOWEST, HIGHEST)


class RateByScore:
    """How often something came true of late, for boxes of about a given score.

    Only the order of scores counts, so they may be probabilities, logits or anything else.
    """

    def __init__(self, prior: float, memory: int, group: int) -> None:
        self._prior, self._group = prior, group
        self._scores: deque[float] = deque(maxlen=memory)
        self._outcomes: deque[bool] = deque(maxlen=memory)
        self._unused = 0
        self._edges: list[float] = []
        self._rates = [prior]

    def __call__(self, score: float) -> float:
        return self._rates[bisect_right(self._edges, score)]

    def learn(self, score: float, outcome: bool) -> None:
        self._scores.append(score)
        self._outcomes.append(outcome)
        self._unused += 1
        if self._unused > 2 + len(self._scores) / 4:
            self._fit()

    def _fit(self) -> None:
        """Fits rates that rise with the score, to groups of neighbouring scores."""
        scores = np.array(self._scores)
        edges = np.unique(np.sort(scores)[:: self._group])[1:]
        groups = edges.searchsorted(scores, "right")
        counts = np.bincount(groups) + 2
        rates = (np.bincount(groups, self._outcomes) + 2 * self._prior) / counts
        self._rates = isotonic_regression(rates, weights=counts).x.tolist()
        self._edges, self._unused = edges.tolist(), 0
