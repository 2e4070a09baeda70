"""Losses on the class logits of points or voxels. They keep fixed shapes and never sync."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmsparse.models.losses.weights import ClassWeights, check_weight, weights_by_label
from mmsparse.registry import MODELS
from mmsparse.utils.checks import check_fraction
from mmsparse.utils.classes import check_classes

MOST_FAVOUR = 10


class SegmentationLoss(nn.Module):
    """What the built-in losses of a segmentor share.

    Args:
        classes: The names of the logits' columns. A head passes them on.
        class_weights: By class name. A class that is not named has weight 1.
        loss_weight: The result is multiplied by it.
        loss_name: Of the term, in the log.
    """

    weights: Tensor

    def __init__(
        self,
        classes: Sequence[str],
        class_weights: ClassWeights,
        loss_weight: float,
        loss_name: str,
    ) -> None:
        super().__init__()
        self.loss_weight, self.loss_name = check_weight("loss_weight", loss_weight), loss_name
        weights = torch.tensor(weights_by_label(class_weights, check_classes(classes)))
        self.register_buffer("weights", weights, persistent=False)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Returns the loss, in at least float32. It is 0 where no row has a label.

        Args:
            logits: (N, classes).
            labels: (N,) int64. A row with -1 is ignored, whatever its logits are.
        """
        logits = logits.where(labels[:, None] >= 0, 0)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        loss = self._unweighted(logits, labels)
        return loss if self.loss_weight == 1 else loss * self.loss_weight

    def _unweighted(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The scalar before `loss_weight`, of logits (N, classes) that are 0 in ignored rows."""
        raise NotImplementedError

    def _one_hot(self, labels: Tensor) -> Tensor:  # (classes, N) bool
        return labels == torch.arange(len(self.weights), device=labels.device)[:, None]

    def _mean_of_present(self, losses: Tensor, counts: Tensor) -> Tensor:  # both (classes,)
        weights = self.weights * (counts > 0)
        return _ratio(losses * weights, weights)


@MODELS.register_module()
class CrossEntropyLoss(SegmentationLoss):
    """Cross-entropy, averaged over the rows by their classes' weights, as torch's is.

    Args:
        classes, class_weights, loss_weight, loss_name: As in `SegmentationLoss`.
        label_smoothing: The share of each target that is spread over all classes.
        favour_rare: A class also weighs `(most / own) ** favour_rare`, up to 10, where `own` counts
            its rows in the batch, and `most` those of the commonest class.
    """

    ignores_spare_rows = True

    def __init__(
        self,
        classes: Sequence[str],
        class_weights: ClassWeights = None,
        label_smoothing: float = 0.0,
        loss_weight: float = 1.0,
        loss_name: str = "class",
        favour_rare: float = 0.0,
    ) -> None:
        super().__init__(classes, class_weights, loss_weight, loss_name)
        self.label_smoothing = check_fraction("label_smoothing", label_smoothing)
        self.favour_rare = check_fraction("favour_rare", favour_rare)

    def _unweighted(self, logits: Tensor, labels: Tensor) -> Tensor:
        weights = self.weights
        if self.favour_rare:
            counts = self._one_hot(labels).sum(1).clamp_min(1)
            weights = weights * (counts.max() / counts).pow(self.favour_rare).clamp_max(MOST_FAVOUR)
        # torch's own mean runs in one CUDA block, and is NaN where every label is ignored.
        each = F.cross_entropy(
            logits,
            labels,
            weights.to(logits.dtype),
            ignore_index=-1,
            reduction="none",
            label_smoothing=self.label_smoothing,
        )
        return _ratio(each, _row_weights(weights, labels))


@MODELS.register_module()
class SoftmaxFocalLoss(SegmentationLoss):
    """`-(1 - p) ** gamma * log(p)` of the true class's p, averaged as `CrossEntropyLoss` is.

    Args:
        classes, class_weights, loss_weight, loss_name: As in `SegmentationLoss`.
        gamma: The higher, the less rows count that are right already. 0 gives cross-entropy.
    """

    ignores_spare_rows = True

    def __init__(
        self,
        classes: Sequence[str],
        class_weights: ClassWeights = None,
        gamma: float = 2.0,
        loss_weight: float = 1.0,
        loss_name: str = "focal",
    ) -> None:
        super().__init__(classes, class_weights, loss_weight, loss_name)
        self.gamma = check_weight("gamma", gamma)

    def _unweighted(self, logits: Tensor, labels: Tensor) -> Tensor:
        surprise = F.cross_entropy(logits, labels, ignore_index=-1, reduction="none")
        missing = -torch.expm1(-surprise)
        weights = _row_weights(self.weights, labels)
        # A power below 1 has no finite gradient at 0.
        return _ratio(missing.clamp_min(1e-12).pow(self.gamma) * surprise * weights, weights)


@MODELS.register_module()
class LovaszLoss(SegmentationLoss):
    """Lovász-softmax, a stand-in for 1 - IoU, averaged over the classes that the batch has.

    Args:
        classes, class_weights, loss_weight, loss_name: As in `SegmentationLoss`.
    """

    ignores_spare_rows = True

    def __init__(
        self,
        classes: Sequence[str],
        class_weights: ClassWeights = None,
        loss_weight: float = 1.0,
        loss_name: str = "lovasz",
    ) -> None:
        super().__init__(classes, class_weights, loss_weight, loss_name)

    def _unweighted(self, logits: Tensor, labels: Tensor) -> Tensor:
        own, shares = self._one_hot(labels), logits.T.softmax(0)
        errors, counts = torch.where(own, 1 - shares, shares), own.sum(1, keepdim=True)
        labelled = labels >= 0
        order = errors.detach().where(labelled, -1).argsort(dim=1, descending=True, stable=True)
        # 1 - IoU if the rows so far were all wrong. Ignored rows come last, and their steps are 0.
        wrong = torch.arange(1, len(labels) + 1, device=labels.device).minimum(labelled.sum())
        # On a GPU, one long running sum is far quicker than a few side by side.
        running = own.gather(1, order).flatten().cumsum(0, dtype=torch.int32).view_as(own)
        union = (counts.cumsum(0) + wrong).sub_(running)
        jaccard = wrong.to(errors.dtype) / union.clamp_min_(1)
        steps = jaccard.diff(dim=1, prepend=jaccard.new_zeros(len(jaccard), 1))
        steps = torch.empty_like(steps).scatter_(1, order, steps)
        return self._mean_of_present((errors * steps).sum(1), counts[:, 0])


@MODELS.register_module()
class DiceLoss(SegmentationLoss):
    """1 - Dice's overlap of softmax and labels, averaged over the classes that the batch has.

    Args:
        classes, class_weights, loss_weight, loss_name: As in `SegmentationLoss`.
        smooth: Added above and below the line of `2 * both / (predicted + labelled)`.
    """

    ignores_spare_rows = True

    def __init__(
        self,
        classes: Sequence[str],
        class_weights: ClassWeights = None,
        smooth: float = 1.0,
        loss_weight: float = 1.0,
        loss_name: str = "dice",
    ) -> None:
        super().__init__(classes, class_weights, loss_weight, loss_name)
        self.smooth = check_weight("smooth", smooth)

    def _unweighted(self, logits: Tensor, labels: Tensor) -> Tensor:
        own, shares = self._one_hot(labels), logits.T.softmax(0) * (labels >= 0)
        both, counts = (shares * own).sum(1), own.sum(1)
        # The clamp only changes absent classes, which do not count but must stay finite.
        overlap = (2 * both + self.smooth) / (shares.sum(1) + counts.clamp_min(1) + self.smooth)
        return self._mean_of_present(1 - overlap, counts)


def _row_weights(weights: Tensor, labels: Tensor) -> Tensor:  # (N,), with 0 in ignored rows
    return weights.index_select(0, labels.clamp_min(0)) * (labels >= 0)


def _ratio(values: Tensor, weights: Tensor) -> Tensor:
    total = weights.sum()
    return values.sum() / total.where(total > 0, 1)
