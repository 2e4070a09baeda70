"""torchsparse's tensors. Their methods change them in place, as there."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...sparse.kernel_spec import PerAxis, per_axis


def _alias(name: str) -> Any:
    return property(lambda self: getattr(self, name), lambda self, to: setattr(self, name, to))


class _Rows:
    F: Any
    C: Any

    def to(self, device: Any, non_blocking: bool = True) -> Any:
        self.F, self.C = (one.to(device, non_blocking=non_blocking) for one in (self.F, self.C))
        return self

    def cuda(self) -> Any:
        return self.to("cuda", False)

    def cpu(self) -> Any:
        return self.to("cpu", False)

    def detach(self) -> Any:
        self.F, self.C = self.F.detach(), self.C.detach()
        return self


class SparseTensor(_Rows):
    """`cmaps` holds the coordinates at each stride, and `kmaps` the kernel maps between them."""

    F, C = _alias("feats"), _alias("coords")

    def __init__(self, feats: Any, coords: Any, stride: PerAxis = 1) -> None:
        self.feats, self.coords, self.s = feats, coords, stride
        self.cmaps: dict[tuple[int, ...], Tensor] = {}
        self.kmaps: dict[tuple[Any, ...], Any] = {}

    @property
    def s(self) -> Any:
        return self.stride

    @s.setter
    def s(self, stride: PerAxis) -> None:
        self.stride = per_axis("stride", stride, 3, 1)

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        return beside(self, self.feats + other.feats)


class PointTensor(_Rows):
    """Points at any places. Its dicts are caches for the caller."""

    def __init__(
        self, feats: Tensor, coords: Tensor, idx_query: Any = None, weights: Any = None
    ) -> None:
        self.F, self.C = feats, coords
        self.idx_query = {} if idx_query is None else idx_query
        self.weights = {} if weights is None else weights
        self.additional_features: dict[str, Any] = {"idx_query": {}, "counts": {}}

    def __add__(self, other: "PointTensor") -> "PointTensor":
        total = PointTensor(self.F + other.F, self.C, self.idx_query, self.weights)
        total.additional_features = self.additional_features
        return total


def beside(x: SparseTensor, feats: Tensor) -> SparseTensor:
    """Other features on the sites of `x`, with its caches."""
    out = SparseTensor(feats, x.coords, x.stride)
    out.cmaps, out.kmaps = x.cmaps, x.kmaps
    return out


def cat(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """Joins the channels of tensors on the same sites."""
    return beside(inputs[0], torch.cat([x.feats for x in inputs], 1))
