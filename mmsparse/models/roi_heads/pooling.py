"""What a `GridRoIHead` asks of its `pooling`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn

from mmsparse.models.parts import FeatureLayout, Scale
from mmsparse.models.roi_heads.base import FirstStage, RawPoints, TrueBoxes
from mmsparse.sparse import CoordSet


class RoIPooling(nn.Module, ABC):
    """The base of a `pooling`, which gives features to the grid points of proposals.

    The head builds it with `layout`, `point_channels`, `point_range` and `voxel_size`.

    Attributes:
        out_channels: Of a grid point.
        padding: For each field that `prepare` gives whose length varies, the value of a spare row.
    """

    out_channels: int
    padding: Mapping[str, float] = MappingProxyType({})

    @abstractmethod
    def prepare(self, points: RawPoints, sites: Sequence[CoordSet]) -> Any:
        """Does what needs neither weights nor proposals. It must not sync.

        Args:
            points: The batch's points, some of which may be spare or not finite.
            sites: Of each of the encoder's scales.

        Returns:
            Tensors in named tuples and lists, which become `FirstStage.points`.
        """

    @abstractmethod
    def forward(
        self, stage: FirstStage, grid: Tensor, targets: TrueBoxes | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Pools features. It must not sync.

        Args:
            stage: What the first stage has computed.
            grid: (B, Q, 3), the grid points of each sample.
            targets: The annotations, in training.

        Returns:
            The features (B * Q, out_channels), and with `targets` any loss terms of its own.
        """


def chosen_scales(layout: FeatureLayout, scales: Sequence[int]) -> list[Scale]:
    """The entries of `layout.scales` that a config's `scales` name."""
    count = len(layout.scales)
    if not isinstance(scales, Sequence) or any(
        not isinstance(scale, int) or not 0 <= scale < count for scale in scales
    ):
        has = f"the sparse scales 0 to {count - 1}" if count else "no sparse scales"
        raise ValueError(f"scales cannot be {scales!r}: middle_encoder has {has}")
    return [layout.scales[scale] for scale in scales]
