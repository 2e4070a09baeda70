"""What a tracker learns about its detector as it goes, in place of settings for each one."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from scipy.optimize import isotonic_regression

LEARNING_RATE = 0.02
WHITENING = 2.0
LOWEST = np.log([[0.02], [0.1]])
HIGHEST = np.log([[30], [30]])


class NoiseLevels:
    """For each class, how exact its boxes are and how abruptly its objects move.

    Both start from a guess, and follow the filters' residuals. Those of a well-set filter have
    the size that it expects, and are independent. If they alternate in sign it trusts the boxes
    too much, and if they keep their sign it lags.
    """

    def __init__(self) -> None:
        self._logs = np.zeros((0, 2, 7))

    def add_class(self) -> None:
        self._logs = np.concatenate([self._logs, np.zeros((1, 2, 7))])

    def factors(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(N, 7) factors on the guessed variances of the detections, and of the motion."""
        factors = np.exp(self._logs).take(labels, 0)
        return factors[:, 0], factors[:, 1]

    def learn(self, labels: np.ndarray, before: np.ndarray, now: np.ndarray) -> None:
        """From tracks' (N, 7) residuals in two frames running, in standard deviations."""
        before, now = np.tanh(before), np.tanh(now)  # outliers count little
        excess = now * now - 0.394  # its mean for a normal distribution
        lag = WHITENING * before * now
        lag[:, 3:6] = 0  # sizes have no motion to lag behind
        change = np.concatenate([excess - lag, excess + lag], 1).reshape(-1, 2, 7)
        counts = np.bincount(labels).take(labels)[:, None, None]  # or a crowd would overshoot
        np.add.at(self._logs, labels, change / (1 / LEARNING_RATE + 2 * counts))
        np.minimum(np.maximum(self._logs, LOWEST), HIGHEST, out=self._logs)


class RateByScore:
    """How often something came true of late, for boxes of about a given score.

    Only the order of scores counts, so they may be probabilities, logits or anything else.
    """

    def __init__(self, prior: float, memory: int, neighbours: int) -> None:
        self._prior, self._neighbours = prior, neighbours
        self._scores: deque[float] = deque(maxlen=memory)
        self._outcomes: deque[bool] = deque(maxlen=memory)
        self._unused = 0
        self._levels, self._rates = np.zeros(0), np.array([prior])

    @property
    def best(self) -> float:
        """The rate of the highest scores."""
        return self._rates[-1]

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        return self._rates.take(self._levels.searchsorted(scores, "right"))

    def learn(self, scores: Sequence[float], outcomes: Sequence[bool]) -> None:
        self._scores.extend(scores)
        self._outcomes.extend(outcomes)
        self._unused += len(scores)
        if self._unused > len(self._scores) / 10:
            self._fit()

    def _fit(self) -> None:
        """Fits rates that rise with the score, to groups of neighbouring scores."""
        scores = np.array(self._scores)
        self._levels = np.unique(np.sort(scores)[:: self._neighbours])[1:]
        groups = self._levels.searchsorted(scores, "right")
        counts = np.bincount(groups) + 2
        rates = (np.bincount(groups, self._outcomes) + 2 * self._prior) / counts
        self._rates, self._unused = isotonic_regression(rates, weights=counts).x, 0
