"""OpenPCDet's boxes, as our ops on points in boxes take them."""

import torch
from torch import Tensor


def from_centres(boxes: Tensor, margin: float = 1e-5) -> Tensor:
    """(..., 7) float64 boxes whose z is the bottom, and whose sides lie `margin` further out."""
    boxes = boxes.detach().to(torch.float64, copy=True)
    boxes[..., 2].sub_(boxes[..., 5], alpha=0.5)
    boxes[..., 3:5].add_(2 * margin)
    return boxes
