"""The scaling of a cloud's fields, as far as a file can do it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mmsparse.datasets.encoding import LOCAL, PER_CLOUD
from mmsparse.inference import Predictor

Divisors = Sequence[float | str]  # of the first fields after x, y, z: numbers, or "cloud"


def inner_divisors(predictor: Predictor) -> Divisors:
    """What the file divides each field by. A scaling that needs more than it is given is left."""
    encoding = predictor.encoding
    in_tiles = encoding.recentre and predictor.task == "detection"
    in_parts = in_tiles or encoding.block_size or getattr(predictor.module, "blocks", None)
    left = (LOCAL, PER_CLOUD) if in_parts else (LOCAL,)
    return [1 if divisor in left else divisor for divisor in encoding.fields.values()]


class Scaling(nn.Module):
    """As `predict` takes arrays: fields are scaled, and those that are not finite become 0."""

    fixed: Tensor
    is_xyz: Tensor

    def __init__(self, divisors: Divisors, width: int) -> None:
        super().__init__()
        numbers = [1, 1, 1, *(1 if divisor == PER_CLOUD else divisor for divisor in divisors)]
        numbers += [1] * (width - len(numbers))
        self.register_buffer("fixed", torch.tensor(numbers, dtype=torch.float32))
        self.register_buffer("is_xyz", torch.arange(width) < 3)
        self.divides = any(number != 1 for number in numbers)
        self.per_cloud = [at for at, divisor in enumerate(divisors, 3) if divisor == PER_CLOUD]

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Gives float32 points (P, C), and (P,) which of them have a finite x, y and z."""
        # In few steps, and with no sum of integers: each costs a GPU's runtime dearly.
        points = points.float() / self.fixed if self.divides else points.float()
        finite = points.abs() < torch.inf
        counted = finite[:, 0] & finite[:, 1] & finite[:, 2]
        points = points.where(finite | self.is_xyz, 0)
        for at in self.per_cloud:
            values = (points[:, at] / _typical_top(points[:, at], counted)).clamp(-2, 2)
            points = torch.cat([points[:, :at], values[:, None], points[:, at + 1 :]], 1)
        return points, counted


def _typical_top(values: Tensor, counted: Tensor) -> Tensor:
    """(1,) NumPy's 99th percentile of the `counted` absolute values, or 1 in place of 0."""
    sizes = torch.cat([values.abs().where(counted, 0), values.new_zeros(2)])
    highest = sizes.topk(values.shape[0] // 100 + 2).values
    count = torch.cat([counted, counted.new_zeros(1)]).sum(0, keepdim=True)  # never of nothing
    hundredths = (count - 1).clamp_min(0)  # of a place, from the top
    above, below = (highest.index_select(0, hundredths // 100 + step) for step in (0, 1))
    top = above + (below - above) * (hundredths % 100 / 100)
    return top.where(top > 0, 1)
