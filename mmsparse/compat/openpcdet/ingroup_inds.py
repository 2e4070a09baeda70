"""Stands in for `ingroup_inds_cuda`, which DSVT uses."""

from torch import Tensor

from ..extensions import lacking
from ..spconv.pairs import earlier_equals

__getattr__ = lacking("ingroup_inds_cuda")


def forward(groups: Tensor, out: Tensor) -> None:
    """Numbers the members of each group from 0."""
    out.copy_(earlier_equals(groups))
