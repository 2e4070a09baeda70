"""Learning-rate schedules. Each is a function of the share of training done, so has no state."""

import math
from collections.abc import Sequence

from mmengine.registry import Registry

from mmsparse.utils.checks import check_fraction, check_numbers

SCHEDULES = Registry("schedule", scope="mmsparse")


@SCHEDULES.register_module()
class OneCycle:
    """Along cosines: from `lr` to `peak` times it over the share `rise`, then to `end` times it.

    Adam's first beta goes from the optimizer's to `peak_beta` and back.
    """

    def __init__(
        self, peak: float = 10.0, end: float = 1e-4, rise: float = 0.4, peak_beta: float = 0.895
    ) -> None:
        if peak <= 0 or end < 0 or not 0 <= peak_beta < 1:
            raise ValueError("peak must be positive, end at least 0, and peak_beta in [0, 1)")
        self.peak, self.end, self.peak_beta = peak, end, peak_beta
        self.rise = check_fraction("rise", rise)

    def __call__(self, done: float, lr: float, beta: float) -> tuple[float, float]:
        if done < self.rise:
            base, distance = 1.0, 1 - done / self.rise
        else:
            base, distance = self.end, (done - self.rise) / (1 - self.rise)
        nearness = (1 + math.cos(math.pi * distance)) / 2  # to the peak
        factor = base + (self.peak - base) * nearness
        return lr * factor, beta + (self.peak_beta - beta) * nearness


@SCHEDULES.register_module()
class StepDecay:
    """Multiplies `lr` by `factor` at each of `milestones`, after a linear `warmup`.

    Both are shares of the whole training, so they follow a change of `epochs`.
    """

    def __init__(
        self, milestones: Sequence[float], factor: float = 0.1, warmup: float = 0.0
    ) -> None:
        shares = check_numbers("milestones", milestones, len(milestones))
        self.milestones = [check_fraction("each of milestones", share) for share in shares]
        self.factor = check_fraction("factor", factor)
        self.warmup = check_fraction("warmup", warmup)

    def __call__(self, done: float, lr: float, beta: float) -> tuple[float, float]:
        if done < self.warmup:
            lr *= 0.01 + 0.99 * done / self.warmup
        return lr * self.factor ** sum(done >= share for share in self.milestones), beta
