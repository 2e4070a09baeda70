"""The order of the sites that a layer makes.

spconv's GPU code sorts them, wherever it gives them any order. Models depend on that: PV-RCNN pools
the first rows within a radius, and so learns from the lowest voxels.
"""

from ...ops.sparse.coords import sort_sites
from ...ops.sparse.kernel_map import KernelMap
from ...sparse import CoordSet, KernelSpec


def sorted_outputs(sites: CoordSet, spec: KernelSpec) -> CoordSet:
    """The sites that `spec` leads to, by sample and then along each axis in turn."""
    outputs = sites.reach(spec)
    bounds = outputs.batch_size, *(outputs.spatial_shape or ())
    return outputs.with_coords(sort_sites(outputs.coords, bounds, outputs.count))


def sorted_kernel_map(sites: CoordSet, spec: KernelSpec) -> tuple[KernelMap, CoordSet]:
    """`sites.kernel_map(spec)`, with `sorted_outputs`."""
    if spec.kind != "submanifold" and spec not in sites.maps:
        outputs = sorted_outputs(sites, spec)
        sites.maps[spec] = sites.map_onto(outputs, spec), outputs
    return sites.kernel_map(spec)
