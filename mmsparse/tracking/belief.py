"""Whether a track is an object, judged by when it was seen and with what scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mmsparse.tracking.learning import RateByScore

# Beliefs and costs are in log odds.
HIT = 1.8  # what a sighting with one of the best scores adds
LEAST_HIT = 0.3  # what any sighting adds, so that whatever is seen steadily gets reported
MISS = 1.0
SURE = 2.0
MOST_BELIEF = 6.0
GATE = 5.2  # the most that a match may cost


@dataclass(slots=True)
class Track:
    name: str
    belief: float  # the log odds that it is an object, when it was last seen
    score: float  # a running mean
    last_score: float
    own_velocity: Sequence[float]  # the detector's last, with NaN for unknown
    id: int = -1  # until it is first reported
    hits: int = 1
    misses: int = 0  # in a row
    unseen: float = 0  # seconds
    forwards: int = 1  # the lead of the boxes that pointed its filter's way over the others

    def vote(self, forwards: bool) -> None:
        self.forwards = min(max(self.forwards + (2 if forwards else -2), -19), 19)

    @property
    def confidence(self) -> float:
        return 1 / (1 + math.exp(-self.belief))

    @property
    def doubt(self) -> float:
        """What it costs a box to continue this track and not a certain one."""
        return min(0.7 * math.log1p(math.exp(MISS * min(self.misses, 20) - self.belief)), 2)


class Judge:
    """Keeps the beliefs of a class's tracks, and learns from their fates what scores mean."""

    def __init__(self) -> None:
        # How often a box is followed by one in the next frame: a track's first box, and any.
        self._starts = RateByScore(prior=0.6, memory=400, group=10)
        self._repeats = RateByScore(prior=0.8, memory=2000, group=30)
        # Of the sure tracks that were missed 1, 2, ... times running, how many came back.
        self._gaps = [2.0] * 5
        self._returns = [1.4, 1.0, 0.6, 0.4, 0.2]

    def start(self, name: str, score: float, velocity: Sequence[float]) -> Track:
        chance = self._starts(score)
        return Track(name, math.log(chance / (1 - chance)), score, score, velocity)

    def gate(self, score: float) -> float:
        """The most that a box's match may cost. A weak box is sooner taken for a stray."""
        return GATE - 0.7 * self._weakness(score)

    def hit(self, track: Track, score: float) -> None:
        self._note_next_frame(track, seen=True)
        self.end_gap(track, returned=True)
        evidence = max(HIT - self._weakness(score), LEAST_HIT) - MISS * min(track.misses, 3)
        track.belief = min(max(track.belief + evidence, -MOST_BELIEF), MOST_BELIEF)
        track.hits += 1
        track.score += (score - track.score) / min(track.hits, 10)
        track.last_score, track.misses, track.unseen = score, 0, 0

    def miss(self, track: Track, step: float) -> None:
        self._note_next_frame(track, seen=False)
        track.misses += 1
        track.unseen += step

    def end_gap(self, track: Track, returned: bool) -> None:
        if track.misses and track.belief > SURE:
            for index in range(min(track.misses, len(self._gaps))):
                self._gaps[index] += 1
                self._returns[index] += returned

    def is_still_there(self, track: Track) -> bool:
        """Whether a track that is being missed will most likely be seen again."""
        index = track.misses - 1
        if track.id < 0 or index >= len(self._gaps):
            return False
        return track.confidence * self._returns[index] / self._gaps[index] > 0.55

    def _weakness(self, score: float) -> float:
        """The log of how much more often such boxes vanish than the best do."""
        return math.log((1.02 - self._repeats(score)) / (1.02 - self._repeats(math.inf)))

    def _note_next_frame(self, track: Track, seen: bool) -> None:
        if not track.misses:
            self._repeats.learn(track.last_score, seen)
            if track.hits == 1:
                self._starts.learn(track.last_score, seen)
