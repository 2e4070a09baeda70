"""Other libraries' APIs on our kernels."""

from .aliases import install

__all__ = ["install"]
