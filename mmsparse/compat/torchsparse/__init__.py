"""Stands in for torchsparse 1.4. Coordinates are (x, y, z, batch), in multiples of the stride."""

from . import nn, utils
from .tensor import PointTensor, SparseTensor, cat

__version__ = "1.4.0"
__all__ = ["PointTensor", "SparseTensor", "cat", "nn", "utils"]
