"""Products and maxima over lists of (row, column) pairs."""

from collections.abc import Sequence

from torch import Tensor

from ...ops.attention.vector import gather_rows
from ...ops.sparse.segment import Segments, segment_reduce
from .functions import Function


def _merged(
    rows: Tensor,
    cols: Tensor,
    size: Sequence[int],
    mat: Tensor,
    how: str,
    vals: Tensor | None = None,
) -> Tensor:
    if len(rows) != len(cols) or len(mat) != size[1]:
        raise ValueError(
            f"{len(rows)} rows, {len(cols)} columns and {len(mat)} of mat do not fit {tuple(size)}"
        )
    if ((rows < 0) | (rows >= size[0]) | (cols < 0) | (cols >= size[1])).any():
        raise ValueError(f"an entry lies outside the {tuple(size)} matrix")
    terms = gather_rows(mat, cols[:, None])[:, 0]
    terms = terms if vals is None else terms * vals.detach()[:, None]
    return segment_reduce(terms, Segments(rows, size[0]), how)


def spmm(
    rows: Tensor,
    cols: Tensor,
    vals: Tensor,
    size: Sequence[int],
    mat: Tensor,
    is_sorted: bool = False,
    cuda_spmm_alg: int = 1,
) -> Tensor:
    """(size[0], C): the matrix with `vals` at `rows` and `cols`, times `mat` (size[1], C)."""
    return _merged(rows, cols, size, mat, "sum", vals)


class MinkowskiSPMMFunction(Function):
    compute = staticmethod(spmm)  # type: ignore[assignment]


class MinkowskiSPMMAverageFunction(Function):
    @staticmethod
    def compute(
        rows: Tensor, cols: Tensor, size: Sequence[int], mat: Tensor, cuda_spmm_alg: int = 1
    ) -> Tensor:  # type: ignore[override]
        return _merged(rows, cols, size, mat, "mean")


class MinkowskiDirectMaxPoolingFunction(Function):
    @staticmethod
    def compute(
        in_map: Tensor, out_map: Tensor, in_feat: Tensor, out_nrows: int, is_sorted: bool = False
    ) -> Tensor:  # type: ignore[override]
        return _merged(out_map, in_map, (out_nrows, len(in_feat)), in_feat, "max")
