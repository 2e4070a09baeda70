"""The base classes of layers and networks."""

import copy

from torch import Tensor, nn

from ...sparse.kernel_spec import PerAxis
from .kernel_generator import KernelGenerator, describe
from .key import CoordinateMapKey, Name
from .rows import not_sparse
from .store import output_stride
from .tensors import SparseTensor

Target = Tensor | CoordinateMapKey | SparseTensor | None


class MinkowskiModuleBase(nn.Module):
    pass


class MinkowskiNetwork(nn.Module):
    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D


class KernelLayer(MinkowskiModuleBase):
    """A layer that slides a window over sites."""

    is_transpose = False

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis,
        dilation: PerAxis,
        generator: KernelGenerator | None,
        expand: bool,
        dimension: int | None,
    ) -> None:
        super().__init__()
        if generator is None:
            generator = KernelGenerator(
                kernel_size, stride, dilation, self.is_transpose, dimension=dimension
            )
        elif dimension not in (None, -1, generator.dimension):
            raise ValueError(f"dimension is {dimension}, the generator's {generator.dimension}")
        if expand and not generator.expand_coordinates:
            generator = copy.copy(generator)
            generator.expand_coordinates = True
        self.kernel_generator, self.dimension = generator, generator.dimension

    def _target(self, input: SparseTensor, coordinates: Target) -> Name | None:
        """The output sites that a caller asks for."""
        if not isinstance(input, SparseTensor):
            raise not_sparse(self, input)
        if coordinates is None:
            return None
        if isinstance(coordinates, CoordinateMapKey):
            return coordinates._value
        manager = input._manager
        if isinstance(coordinates, SparseTensor):
            if coordinates._manager is manager:
                return coordinates._key._value
            stride, coordinates = coordinates._key._value[0], coordinates.C
        else:
            window = self.kernel_generator._window
            stride = output_stride(input._key._value[0], window, self.is_transpose)
        manager._require_columns("coordinates", coordinates)
        return manager._insert(coordinates.to(input.device), manager._fresh(stride, "given"))[0]

    def extra_repr(self) -> str:
        return describe(self.kernel_generator)
