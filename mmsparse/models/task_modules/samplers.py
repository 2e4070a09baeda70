"""Which anchors or proposals a training step learns from. Shapes are fixed, and nothing syncs."""

import torch
from torch import Tensor

from mmsparse.registry import TASK_UTILS
from mmsparse.utils.checks import check_count, check_fraction


@TASK_UTILS.register_module()
class TakeAllSampler:
    """Takes every positive and negative. It is also the base of any `sampler`."""

    def sample(self, positive: Tensor, negative: Tensor) -> tuple[Tensor, Tensor]:
        """Chooses among each sample's N anchors or proposals.

        Args:
            positive: (B, N) bool, those that match a box.
            negative: (B, N) bool, those that are background.

        Returns:
            The chosen ones of each, as two masks (B, N).
        """
        return positive, negative


@TASK_UTILS.register_module()
class RandomSampler(TakeAllSampler):
    """Takes positives at random up to a share, and fills up with random negatives.

    Args:
        count: The most that are taken of a sample.
        positive_share: The greatest share of `count` that is positive.
    """

    def __init__(self, count: int = 512, positive_share: float = 0.5) -> None:
        self.count = check_count("count", count, 1)
        self.positives = round(count * check_fraction("positive_share", positive_share))
        if not self.positives:
            raise ValueError(f"a positive_share of {positive_share} of {count} takes no positive")

    def sample(self, positive: Tensor, negative: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the chosen ones of the masks `positive` and `negative` (B, N), as two masks."""
        positive = self._draw(positive, self.positives)
        return positive, self._draw(negative, self.count - positive.sum(1, keepdim=True))

    def _draw(self, mask: Tensor, quota: Tensor | int) -> Tensor:
        lots = torch.rand(mask.shape, device=mask.device).where(mask, -1)
        rows = lots.topk(min(self.count, mask.shape[1])).indices
        within = torch.arange(rows.shape[1], device=mask.device) < quota
        return torch.zeros_like(mask).scatter_(1, rows, within.expand_as(rows)) & mask


@TASK_UTILS.register_module()
class ProposalSampler:
    """Takes a fixed number of proposals at random: positives, hard background and easy background.

    A kind that is short is drawn again in turn, and one that is absent leaves its share to the
    others. It is also the base of any `sampler` of a `GridRoIHead`.

    Args:
        count: How many are taken of a sample.
        positive_share: The greatest share of `count` that is positive, if there is background.
        positive_iou: The overlap from which a proposal is positive, and learns its box.
        hard_iou: The overlap from which background is hard.
        hard_share: The greatest share of the background that is hard, if some is easy.
    """

    def __init__(
        self,
        count: int = 128,
        positive_share: float = 0.5,
        positive_iou: float = 0.55,
        hard_iou: float = 0.1,
        hard_share: float = 0.8,
    ) -> None:
        self.count = check_count("count", count, 2)
        self.positives = round(count * check_fraction("positive_share", positive_share))
        if not self.positives:
            raise ValueError(f"a positive_share of {positive_share} of {count} takes no positive")
        self.positive_iou = check_fraction("positive_iou", positive_iou)
        self.hard_iou = check_fraction("hard_iou", hard_iou)
        if not hard_iou < positive_iou:
            raise ValueError(f"hard_iou must be below positive_iou, {positive_iou}, not {hard_iou}")
        self.hard_share = check_fraction("hard_share", hard_share)

    def sample(self, overlaps: Tensor, usable: Tensor) -> Tensor:
        """Chooses among each sample's M proposals.

        Args:
            overlaps: (B, M), each proposal's best IoU with a true box.
            usable: (B, M) bool, false in spare rows. Those are taken only if there is no other.

        Returns:
            (B, count) int64, the chosen proposals.
        """
        kinds = (overlaps < self.positive_iou).long() + (overlaps < self.hard_iou)
        kinds = kinds.where(usable, 3)
        shuffled = (2 * kinds + torch.rand_like(overlaps)).argsort(dim=1)
        sizes = (kinds[..., None] == torch.arange(3, device=kinds.device)).sum(1)
        positive, hard, easy = sizes.split(1, 1)

        positives = positive.clamp_max(self.positives).where(hard + easy > 0, self.count)
        background = self.count - positives
        hard_ones = (background.double() * self.hard_share).long().minimum(hard)
        first_easy = positives + hard_ones.where(easy > 0, background)

        slots = torch.arange(self.count, device=kinds.device)
        kind = (slots >= positives).long() + (slots >= first_easy)
        starts = sizes.cumsum(1) - sizes
        places = starts.gather(1, kind) + slots % sizes.gather(1, kind).clamp_min(1)
        return shuffled.gather(1, places)
