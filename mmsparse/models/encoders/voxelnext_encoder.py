"""The encoder of VoxelNeXt: from voxels to sparse features seen from above."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from mmsparse.models.checks import MAX_COUNT, check_stages, norm_arguments
from mmsparse.models.encoders.base import Encoder
from mmsparse.models.flattening import flat_sites, flatten
from mmsparse.models.parts import Scale
from mmsparse.nn import SparseBasicBlock, SparseConvModule, SparseSequential, prefetch_maps
from mmsparse.registry import MODELS
from mmsparse.sparse import CoordSet, SparseTensor
from mmsparse.utils.checks import check_count

_MAX_STAGES = 12


@MODELS.register_module()
class VoxelNeXtEncoder(Encoder):
    """Stages of residual blocks, of which the coarsest are summed over their height.

    Each stage after the first opens by halving the grid. A last convolution spreads the sum by one
    cell. The `scales` are the end of each stage, and then that result, on a grid 1 high.

    Args:
        in_channels, grid_shape: The detector supplies them.
        channels: Of each stage.
        layers: The number of residual blocks in each stage.
        joined: How many of the last stages are summed, at the resolution of the first of them.
            They must be equally wide.
        final_channels: Of the last convolution.
        norm_eps, norm_momentum: Of the batch norms.
    """

    ignores_spare_rows = True

    def __init__(
        self,
        in_channels: int,
        grid_shape: Sequence[int],
        channels: Sequence[int] = (16, 32, 64, 128, 128, 128),
        layers: Sequence[int] = (2, 2, 2, 2, 2, 2),
        joined: int = 3,
        final_channels: int = 128,
        norm_eps: float = 1e-3,
        norm_momentum: float = 0.01,
    ) -> None:
        super().__init__()
        stages = len(check_stages("channels", channels))
        check_count("the number of stages in channels", stages, 1, _MAX_STAGES)
        check_stages("layers", layers, stages)
        self.joined = check_count("joined", joined, 1, stages)
        if len(set(channels[-joined:])) > 1:
            raise ValueError(
                f"the last {joined} stages are summed (joined), so their channels must be equal, "
                f"not {list(channels[-joined:])}"
            )
        self.out_channels = check_count("final_channels", final_channels, 1, MAX_COUNT)
        norm_cfg = dict(type="BN1d", **norm_arguments(norm_eps, norm_momentum))
        spreading = partial(SparseConvModule, conv_type="SparseConv3d", norm_cfg=norm_cfg)

        self.conv_input = SparseConvModule(in_channels, channels[0], 3, norm_cfg=norm_cfg)
        self.stages = nn.ModuleList()
        for stage, (width, depth) in enumerate(zip(channels, layers, strict=True)):
            halving = [spreading(channels[stage - 1], width, 3, 2, 1)] if stage else []
            blocks = [SparseBasicBlock(width, width, norm_cfg) for _ in range(depth)]
            self.stages.append(SparseSequential(*halving, *blocks))
        self.conv_out = spreading(channels[-1], final_channels, (1, 3, 3), padding=(0, 1, 1))

        # One slice more, as published weights had it.
        self.spatial_shape = (grid_shape[0] + 1, *grid_shape[1:])
        self.stride = 2 ** (stages - joined)
        self.scales = [Scale(width, 2**i, 2**i) for i, width in enumerate(channels)]
        self.scales.append(Scale(final_channels, self.stride, self.spatial_shape[0]))

    def input_columns(self, names: list[str]) -> dict[str, list[str]]:
        """Returns, for each key that reads the inputs `names`, the names along its last axis."""
        return {"conv_input.0.weight": names}

    def prepare(self, voxels: SparseTensor) -> list[CoordSet]:
        """Returns the sites of each scale, having built the kernel maps for `voxels`."""
        prefetch_maps(self.stages, voxels.sites)
        stages: list[Any] = list(self.stages)
        sites = [voxels.sites]
        for stage in stages[1:]:
            sites.append(stage[0][0].map_from(sites[-1])[1])
        return [*sites, self.conv_out[0].map_from(flat_sites(sites[-self.joined :]))[1]]

    def sparse_features(self, voxels: SparseTensor) -> list[SparseTensor]:
        """Returns the features of `voxels` at each scale."""
        x, scales = self.conv_input(voxels), []
        for stage in self.stages:
            x = stage(x)
            scales.append(x)
        return [*scales, self.conv_out(flatten(scales[-self.joined :]))]
