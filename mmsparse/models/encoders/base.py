"""What a detector asks of its `middle_encoder`."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, Literal, NamedTuple

from torch import Tensor, nn

from mmsparse.models.parts import Scale
from mmsparse.nn import prefetch_maps
from mmsparse.sparse import CoordSet, SparseTensor


class Pillars(NamedTuple):
    """The V occupied columns of a batch, with their points.

    Attributes:
        points: (V, max_points, C), with zeros in empty slots.
        coords: (V, 4) int32: batch, 0, y, x.
        num_points: (V,) int32, with 0 in spare rows.
        batch_size: The number of samples.
        sites: The same columns as sites on a grid 1 high, or None if no part of the detector
            reads sparse features.
    """

    points: Tensor
    coords: Tensor
    num_points: Tensor
    batch_size: int
    sites: CoordSet | None = None


class Encoder(nn.Module):
    """The base of a `middle_encoder`.

    One that gives only a map writes `forward`. One that has sparse features states its `scales`,
    and writes `sparse_features` and `prepare`.

    Attributes:
        takes: With "voxels", the detector builds the encoder with `in_channels` and `grid_shape`
            (z, y, x), and gives it each voxel's mean point as a sparse tensor. With "pillars", it
            is built with `point_range` and `voxel_size` too, and gets `Pillars`.
        spatial_shape: Of the voxels that it takes: `grid_shape`, or larger.
        out_channels: Of its map, or None if it can give none.
        stride: How many voxels a cell of its map spans in x and in y.
        scales: Describes each of its sparse tensors, finest first.
        padding: For each field of its input whose length varies, the value of a spare row.
    """

    takes: ClassVar[Literal["voxels", "pillars"]] = "voxels"
    spatial_shape: Sequence[int]
    out_channels: int | None = None
    stride: int = 1
    scales: Sequence[Scale] = ()
    padding: Mapping[str, float] = MappingProxyType({})

    def prepare(self, voxels: Any) -> list[CoordSet]:
        """Builds the kernel maps for `voxels`, so that encoding them never syncs.

        Returns:
            The sites of each of `scales`.
        """
        if isinstance(voxels, SparseTensor):
            prefetch_maps(self, voxels.sites)
        return []

    def sparse_features(self, voxels: Any) -> list[SparseTensor]:
        """Returns a sparse tensor for each of `scales`, from `voxels`, which may be pillars."""
        raise NotImplementedError(f"{type(self).__name__} has no sparse features")

    def to_map(self, scales: Sequence[SparseTensor]) -> Tensor:
        """Returns the map (B, out_channels, H, W) from the `scales` of `sparse_features`."""
        return scales[-1].bev()

    def forward(self, voxels: Any) -> Tensor:
        """Returns the map (B, out_channels, H, W) of `voxels`, which may be pillars."""
        return self.to_map(self.sparse_features(voxels))
