"""mmcv's focal loss, which mmdet calls on a GPU. A class past the last is the background."""

import torch
from torch import Tensor
from torch.nn import functional as F


def _focal_terms(
    logits: Tensor, labels: Tensor, weight: Tensor, alpha: float
) -> tuple[Tensor, ...]:
    """The logit of each wrong answer, whether that is "no", and the factor of its loss."""
    classes = logits.shape[1]
    true = labels[:, None] == torch.arange(classes, device=logits.device)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    factor = torch.full_like(wide, 1 - alpha).masked_fill_(true, alpha)
    if weight.numel():
        if bool(((labels < 0) | (labels >= classes)).any()):
            raise ValueError("a focal loss with class weights has no weight for the background")
        factor *= weight[labels, None]
    return wide.where(~true, -wide), true, factor


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, out: Tensor, gamma: float, alpha: float
) -> None:
    wrong, _, factor = _focal_terms(logits, labels, weight, alpha)
    out.copy_(factor * wrong.sigmoid() ** gamma * F.softplus(wrong))


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, out: Tensor, gamma: float, alpha: float
) -> None:
    wrong, true, factor = _focal_terms(logits, labels, weight, alpha)
    doubt = wrong.sigmoid()
    slope = factor * doubt**gamma * (doubt + gamma * (1 - doubt) * F.softplus(wrong))
    out.copy_(slope.where(~true, -slope))
