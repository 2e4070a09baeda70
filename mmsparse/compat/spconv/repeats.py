"""Sites that several rows share, as where Pointcept merges two scenes into one sample.

Every row stays, and is its own centre tap. Its neighbours, and strided layers, see the lowest row
of a site. The other rows are moved apart for the kernel maps, and their sums are added afterwards.
"""

import torch
from torch import Tensor

from ...ops.attention.vector import gather_rows
from ...ops.sparse.conv import sparse_conv
from ...ops.sparse.coords import unique_coords
from ...ops.sparse.kernel_map import KernelMap
from ...sparse import CoordSet, KernelSpec
from .order import sorted_outputs

REPEATS = "_repeats"  # an attribute of such a set of sites


class Repeats:
    """The later rows of shared sites.

    Attributes:
        first: (V,) the lowest row of every site.
    """

    def __init__(self, sites: CoordSet) -> None:
        coords, self.first, inverse = unique_coords(sites.coords)
        lowest = self.first[inverse]
        self._later = (lowest != torch.arange(len(lowest), device=lowest.device)).nonzero()[:, 0]
        self._shared, self._site_of_later = lowest[self._later].unique(return_inverse=True)
        self.distinct = CoordSet(coords, sites.spatial_shape, sites.batch_size)
        apart, total = sites.coords.clone(), sites.batch_size + len(self._later)
        apart[self._later, 0] = torch.arange(sites.batch_size, total).to(apart)  # each by itself
        self._apart = CoordSet(apart, sites.spatial_shape, total, check=False)
        self._neighbours: dict[KernelMap, KernelMap] = {}

    def kernel_map(self, sites: CoordSet, spec: KernelSpec) -> tuple[KernelMap, CoordSet]:
        """As that of the `sites`, but the later rows have no neighbour."""
        if spec.kind == "submanifold":
            return self._apart.kernel_map(spec)[0], sites
        outputs = sorted_outputs(self.distinct, spec)
        return self._apart.map_onto(outputs, spec), outputs

    def convolve(
        self, features: Tensor, weight: Tensor, kernel_map: KernelMap, inverse: bool
    ) -> Tensor:
        """A convolution onto these sites, along one of their maps, without a bias."""
        sums = sparse_conv(features, weight, kernel_map)
        if inverse:
            missing = sums[self._shared]
        else:
            if kernel_map not in self._neighbours:
                table = kernel_map.table[self._shared]
                table = table.where(table != self._shared[:, None], -1)
                self._neighbours[kernel_map] = KernelMap(table, len(features))
            missing = sparse_conv(features, weight, self._neighbours[kernel_map])
        return sums.index_add(
            0, self._later, gather_rows(missing, self._site_of_later[:, None])[:, 0]
        )


def repeats_of(sites: CoordSet) -> Repeats | None:
    """None if the sites are distinct. It waits for the device unless they have been checked."""
    if REPEATS not in sites.__dict__ and sites.is_faulty():
        repeats = Repeats(sites)
        if len(repeats.first) == len(sites) or repeats.distinct.is_faulty():
            sites.check()  # names the row that lies outside the grid
        sites.__dict__[REPEATS] = repeats
    return sites.__dict__.get(REPEATS)
