"""Sparse tensors, their sites, and the kernel maps between sites."""

from .coord_set import CoordSet
from .kernel_spec import KernelSpec
from .point_set import PointSet
from .tensor import SparseTensor, cat

__all__ = ["CoordSet", "KernelSpec", "PointSet", "SparseTensor", "cat"]
