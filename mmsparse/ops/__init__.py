"""Functions on plain tensors, each with a CPU kernel, a CUDA kernel and a twin in `reference`."""

from .coords import unique_coords

__all__ = ["unique_coords"]
