"""What all sparse layers share: how they get from their input's sites to their output's."""

from torch import nn

from ..ops.sparse.kernel_map import KernelMap
from ..sparse.coord_set import CoordSet
from ..sparse.kernel_spec import KernelSpec, PerAxis, Region, per_axis
from ..sparse.tensor import SparseTensor, Step

Route = tuple[KernelMap, CoordSet, Step | None]
Sites = CoordSet | SparseTensor


class SparseModule(nn.Module):
    """Marks a module that takes a sparse tensor. `SparseSequential` gives others the features."""


class KernelLayer(SparseModule):
    """A layer that slides a kernel over sites, or, if `inverse`, undoes one that did."""

    def __init__(self, spec: KernelSpec, inverse: bool, indice_key: str | None) -> None:
        super().__init__()
        self.spec, self.inverse, self.indice_key = spec, inverse, indice_key

    def map_from(self, sites: CoordSet) -> tuple[KernelMap, CoordSet]:
        """Returns this layer's map from `sites`, which keep it, and its output sites."""
        return sites.kernel_map(self.spec)

    def _route(self, sites: CoordSet, step: Step | None) -> Route:
        if self.inverse:
            return self._route_back(sites, step)
        kernel_map, outputs = self.map_from(sites)
        if outputs is not sites:
            step = Step(sites, kernel_map, self.spec, self.indice_key, step)
        return kernel_map, outputs, step

    def _route_back(self, sites: CoordSet, step: Step | None) -> Route:
        name = type(self).__name__
        if step is None:
            raise ValueError(f"{name} has nothing to undo: no layer changed this tensor's sites")
        if self.indice_key is not None and step.key != self.indice_key:
            raise ValueError(
                f"{name} has indice_key {self.indice_key!r}, but the layer that made this tensor's"
                f" sites had {step.key!r}"
            )
        if step.spec.size != self.spec.size:
            raise ValueError(
                f"{name} has kernel_size {self.spec.size}, but the layer that it undoes had"
                f" {step.spec.size}"
            )
        if step.spec.positions != self.spec.positions:
            raise ValueError(f"{name} needs the same region as the layer that it undoes")
        return step.kernel_map.transposed(), step.inputs, step.earlier

    def enter(self, x: SparseTensor, sites: Sites | None = None) -> tuple[KernelMap, SparseTensor]:
        """This layer's map, and its output, on `sites` if given, still with x's features."""
        if not isinstance(x, SparseTensor):
            raise not_sparse(self, x)
        if sites is not None:
            return self._enter_onto(x, sites)
        out = x.with_features(x.features)
        kernel_map, out.sites, out.last_step = self._route(x.sites, x.last_step)
        return kernel_map, out

    def _enter_onto(self, x: SparseTensor, sites: Sites) -> tuple[KernelMap, SparseTensor]:
        name = type(self).__name__
        outputs = sites.sites if isinstance(sites, SparseTensor) else sites
        if not isinstance(outputs, CoordSet):
            raise TypeError(
                f"sites must be a CoordSet or a sparse tensor, got {type(sites).__name__}"
            )
        if self.inverse:
            raise ValueError(f"{name} finds its own sites; give them to a transposed layer instead")
        if outputs.batch_size != x.batch_size:
            raise ValueError(f"{name} cannot go from {x.sites} to another batch_size in {outputs}")
        kernel_map, out = x.sites.kept_map_onto(outputs, self.spec), x.with_features(x.features)
        if outputs is not x.sites:
            out.sites = outputs
            out.last_step = Step(x.sites, kernel_map, self.spec, self.indice_key, x.last_step)
        return kernel_map, out

    def extra_repr(self) -> str:
        text = f"kernel_size={self.spec.size}"
        if self.spec.positions:
            text += f", region of {self.spec.volume}"
        if self.spec.kind != "submanifold" and not self.inverse:
            text += f", stride={self.spec.stride}, padding={self.spec.padding}"
        return text + (f", dilation={self.spec.dilation}" if max(self.spec.dilation) > 1 else "")


def sliding_spec(
    submanifold: bool,
    ndim: int,
    kernel_size: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    region: Region,
) -> KernelSpec:
    """A regular kernel, or one that keeps its input's sites."""
    kind = "submanifold" if submanifold else "regular"
    spec = KernelSpec.make(kind, ndim, kernel_size, stride, padding, dilation, region=region)
    if submanifold and per_axis("stride", stride, ndim, 1) != spec.stride:
        raise ValueError(
            f"a submanifold layer keeps its sites; for stride {stride} use SparseConv3d or another"
            " regular layer"
        )
    return spec


def transposed_spec(
    ndim: int,
    kernel_size: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    output_padding: PerAxis,
    region: Region,
) -> KernelSpec:
    spec = KernelSpec.make(
        "transposed", ndim, kernel_size, stride, padding, dilation, output_padding, region
    )
    per_axis("output_padding", output_padding, ndim, 0)  # a spec may hold a negative one
    return spec


def prefetch_maps(module: nn.Module, sites: CoordSet) -> None:
    """Builds every kernel map that `module` will need on `sites`, so that its forward never syncs.

    The layers are taken in the order they were defined in, each feeding the next. A map that this
    misses is built when it is needed. The walk ends at an inverse layer: those need no new sites.

    Args:
        module: Any module. Its sparse layers are found among its children.
        sites: Those of its input, which keep the maps.
    """
    pending: list[nn.Module | None] = [module]
    while pending:
        current = pending.pop()
        if isinstance(current, KernelLayer):
            if current.inverse:
                return
            sites = current.map_from(sites)[1]
        elif current is not None:
            pending.extend(reversed(current._modules.values()))


def not_sparse(layer: nn.Module, given: object) -> TypeError:
    return TypeError(f"{type(layer).__name__} takes a sparse tensor, got {type(given).__name__}")


def sites_of(x: SparseTensor, layer: nn.Module) -> CoordSet:
    """The checked sites of a layer's input."""
    if not isinstance(x, SparseTensor):
        raise not_sparse(layer, x)
    x.sites.check()
    return x.sites
