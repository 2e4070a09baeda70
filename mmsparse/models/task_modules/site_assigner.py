"""Boxes as Gaussian peaks on sparse sites, as VoxelNeXt has them."""

import torch
from torch import Tensor

from mmsparse.models.task_modules.peak_assigner import PeakAssigner
from mmsparse.registry import TASK_UTILS


@TASK_UTILS.register_module()
class NearestSiteAssigner(PeakAssigner):
    """Gives each box the site nearest its centre, however far that is.

    It has the keys of `PeakAssigner`, and is the base of any `assigner` of a `SparseCenterHead`.
    """

    def assign(
        self, sites: Tensor, centres: Tensor, sizes: Tensor, channels: Tensor, classes: int
    ) -> tuple[Tensor, Tensor]:
        """Matches the boxes of one sample, and draws Gaussians about their centres and sites.

        Args:
            sites: (N, 2), the x and y of at least one site, in cells.
            centres: (G, 2), those of each box's centre.
            sizes: (G, 2), each box's length and width in cells.
            channels: (G,), each box's heat map, or -1 for none.
            classes: The number of heat maps, C.

        Returns:
            The row (G,) of each box's site, and the heat (N, C), which is exactly 1 at those.
        """
        from_centre = _squared_distances(centres, sites)
        rows = from_centre.argmin(1)
        distances = from_centre.minimum(_squared_distances(sites[rows], sites))
        spread = (2 * self.radius(sizes) + 1).square()[:, None] / 18  # sigma = (2r + 1) / 6
        peaks = (distances / -spread).exp_().where(channels[:, None] >= 0, 0)
        index = channels.clamp_min(0)[:, None].expand_as(peaks)
        return rows, peaks.new_zeros(classes, len(sites)).scatter_reduce_(0, index, peaks, "amax").T


def _squared_distances(first: Tensor, second: Tensor) -> Tensor:
    along_x, along_y = (first[:, None, axis] - second[:, axis] for axis in (0, 1))
    return torch.addcmul(along_x.square_(), along_y, along_y)
