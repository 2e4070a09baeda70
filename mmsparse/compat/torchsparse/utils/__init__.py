"""torchsparse's helpers for loading data."""

from ....sparse.kernel_spec import PerAxis, per_axis


def make_ntuple(x: PerAxis, ndim: int) -> tuple[int, ...]:
    """`ndim` integers, of one or so many."""
    return per_axis("x", x, ndim, -(2**31))
