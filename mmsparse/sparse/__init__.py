"""Sparse tensors, their sites, and the kernel maps between sites."""

from .coord_set import CoordSet
from .kernel_spec import KernelSpec
from .tensor import SparseTensor, cat

__all__ = ["CoordSet", "KernelSpec", "SparseTensor", "cat"]
