"""PAConv in a PointNet++ U-Net."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from mmsparse.models.backbones.point_parts import OFFSETS, norm_columns, point_levels
from mmsparse.models.checks import check_stages
from mmsparse.nn import FeaturePropagation, PAConv
from mmsparse.nn.fusion import normalize
from mmsparse.nn.paconv import kernel_similarity
from mmsparse.nn.point_parts import RowMLP
from mmsparse.registry import MODELS
from mmsparse.sparse import PointSet, SparseTensor
from mmsparse.utils.checks import check_count, check_fraction


@MODELS.register_module()
class PAConvNet(nn.Module):
    """A level's first PAConv goes to its sampled points, and the others work among those.

    Args:
        in_channels: How many values a point has, x, y and z first.
        encoder_channels, decoder_channels: The widths of each level's layers, in order of use.
        sample_stride: Each level keeps one point in this many.
        xyz_features: Whether x, y and z are features too, beside the values after them.
        dropout: The rate, on the output.
        similarity_weight: Of the loss on the squared cosines between a layer's kernels.
        neighbors, num_kernels, score_channels, score_position: As in `PAConv`.
    """

    ignores_spare_rows = "in inference"

    def __init__(
        self,
        in_channels: int,
        encoder_channels: Sequence[Sequence[int]] = (
            (32, 32, 64),
            (64, 64, 128),
            (128, 128, 256),
            (256, 256, 512),
        ),
        decoder_channels: Sequence[Sequence[int]] = (
            (256, 256),
            (256, 256),
            (256, 128),
            (128, 128, 128),
        ),
        sample_stride: int = 4,
        neighbors: int = 32,
        num_kernels: int = 16,
        score_channels: Sequence[int] = (8, 16, 16),
        score_position: str | None = "center",
        xyz_features: bool = True,
        dropout: float = 0.5,
        similarity_weight: float = 10.0,
    ) -> None:
        super().__init__()
        if not encoder_channels or len(encoder_channels) != len(decoder_channels):
            raise ValueError("encoder_channels and decoder_channels need a list for each level")
        if not similarity_weight >= 0:
            raise ValueError(f"similarity_weight must be at least 0, not {similarity_weight}")
        self.sample_stride = check_count("sample_stride", sample_stride, 1)
        self.neighbors, self.similarity_weight = neighbors, similarity_weight
        self.first_feature = 0 if xyz_features else 3
        width = in_channels - self.first_feature
        if width < 1:
            raise ValueError("points with only x, y and z need xyz_features")
        conv = partial(
            PAConv,
            neighbors=neighbors,
            num_kernels=num_kernels,
            score_channels=score_channels,
            score_position=score_position,
        )
        self.input_norm = nn.BatchNorm1d(width)
        self.encoder, self.decoder, skips = nn.ModuleList(), nn.ModuleList(), []
        for level in encoder_channels:
            widths = check_stages("a level of encoder_channels", level)
            first = conv(width, widths[0], sample_stride, use_xyz=True)
            self.encoder.append(nn.ModuleList([first, *(conv(*two) for two in pairwise(widths))]))
            skips.append(width)
            width = widths[-1]
        for level in decoder_channels:
            widths = check_stages("a level of decoder_channels", level)
            self._coarse_channels = (
                width  # in the end, those that the last level joins the inputs to
            )
            self.decoder.append(FeaturePropagation(width, skips.pop(), widths, sample_stride))
            width = widths[-1]
        self.head = nn.Sequential(
            RowMLP(width, width), nn.Dropout(check_fraction("dropout", dropout))
        )
        self.out_channels = width

    def input_columns(self, names: list[str]) -> dict[str, list[str]]:
        """Returns, for each key that reads the inputs `names`, the names along its last axis."""
        names, last = names[self.first_feature :], len(self.decoder) - 1
        coarse = [f"channel {index}" for index in range(self._coarse_channels)]
        return norm_columns(names) | {
            "encoder.0.0.bank": OFFSETS + names,
            f"decoder.{last}.mlp.linears.0.weight": coarse + names,
        }

    def prepare(self, voxels: SparseTensor) -> list[PointSet]:
        """Returns the sampled points of each level, and their neighbours, for `voxels`."""
        levels = point_levels(voxels, self.sample_stride, len(self.encoder) + 1)
        for fine, coarse in pairwise(levels):
            fine.neighbors(self.neighbors, self.sample_stride)
            coarse.neighbors(self.neighbors)
        return levels

    def forward(self, voxels: SparseTensor, levels: Sequence[PointSet]) -> SparseTensor:
        """Returns (V, out_channels) on the sites of `voxels`. `levels` is from `prepare`."""
        x = normalize(voxels.features[:, self.first_feature :], self.input_norm, relu=False)
        skips = []
        for layers, (fine, coarse) in zip(self.encoder, pairwise(levels), strict=True):
            skips.append((fine, x))
            for index, layer in enumerate(layers.children()):
                x = layer(x, coarse if index else fine)
        for layer in self.decoder:
            x = layer(x, *skips.pop())
        return voxels.replace_features(self.head(x))

    def penalties(self) -> dict[str, Tensor]:
        """Returns the loss on the similarity of kernels, unless its weight is 0."""
        if not self.similarity_weight:
            return {}
        layers = [layer for layer in self.encoder.modules() if isinstance(layer, PAConv)]
        return {"similarity": self.similarity_weight * kernel_similarity(layers)}
