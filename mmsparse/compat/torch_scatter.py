"""Stands in for torch_scatter. An empty group gives 0, or 1 in a product."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import ops

__version__ = "2.1.2"
_TORCH_NAMES = {"sum": "sum", "mul": "prod", "min": "amin", "max": "amax"}


def _spread(index: Tensor, like: Tensor, dim: int) -> Tensor:
    """`index` in the shape of `like`. One with a single axis runs along `dim`."""
    shape = (*[1] * (dim if index.dim() == 1 else 0), *index.shape)
    return index.view(*shape, *[1] * (like.dim() - len(shape))).expand_as(like)


def _groups(index: Tensor, dim: int, out: Tensor | None, dim_size: int | None) -> int:
    if out is None and dim_size is None:
        return int(index.max()) + 1 if index.numel() else 0
    return int(dim_size or 0) if out is None else out.shape[dim]


def _reduce(src: Tensor, index: Tensor, dim: int, groups: int, reduce: str) -> Tensor:
    if index.dim() == 1 and src.is_floating_point() and src.numel() and reduce != "mul":
        rows, segments = src.movedim(dim, 0), ops.Segments(index.expand(src.shape[dim]), groups)
        flat = rows.reshape(len(rows), -1)
        if reduce == "min":
            found = 0 - ops.segment_reduce(-flat, segments, "max")
        else:
            found = ops.segment_reduce(flat, segments, reduce)
        return found.view(groups, *rows.shape[1:]).movedim(0, dim).contiguous()
    if reduce == "mean":
        return _mean(_reduce(src, index, dim, groups, "sum"), index, src, dim)
    start = src.new_full((*src.shape[:dim], groups, *src.shape[dim + 1 :]), int(reduce == "mul"))
    places = _spread(index, src, dim).long()
    return start.scatter_reduce(dim, places, src, _TORCH_NAMES[reduce], include_self=False)


def _mean(sums: Tensor, index: Tensor, src: Tensor, dim: int) -> Tensor:
    ones = torch.ones_like(src, dtype=torch.int64)
    counts = _reduce(ones, index, dim, sums.shape[dim], "sum").clamp_min(1)
    return sums.div(counts, rounding_mode=None if sums.is_floating_point() else "floor").to(sums)


def _check(index: Tensor, groups: int) -> None:
    """Our segments would leave such rows out. This does not wait for a GPU."""
    inside = ((index >= 0) & (index < groups)).all()
    torch._assert_async(inside, f"an index lies outside the {groups} groups")


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Merges the values of `src` that share an `index` along `dim`, and those of `out`."""
    reduce, dim = "sum" if reduce == "add" else reduce, dim % src.dim()
    if reduce not in (*_TORCH_NAMES, "mean"):
        raise ValueError(f"reduce must be sum, mean, mul, min or max, got {reduce!r}")
    groups = _groups(index, dim, out, dim_size)
    _check(index, groups)
    if out is None:
        return _reduce(src, index, dim, groups, reduce)
    places, name = _spread(index, src, dim).long(), _TORCH_NAMES.get(reduce, "sum")
    merged = out.clone().scatter_reduce(dim, places, src, name)
    return out.copy_(_mean(merged, index, src, dim) if reduce == "mean" else merged)


def _with_winners(
    src: Tensor, index: Tensor, dim: int = -1, *more: Any, reduce: str, **named: Any
) -> tuple[Tensor, Tensor]:
    """The extremes, and the first place of each in `src`, or its length if there is none."""
    found, dim = scatter(src, index, dim, *more, reduce=reduce, **named), dim % src.dim()  # type: ignore[misc]
    places, length = _spread(index, src, dim).long(), src.shape[dim]
    positions = _spread(torch.arange(length, device=src.device), src, dim)
    positions = positions.where((src == found.gather(dim, places)) | (src != src), length)
    none = torch.full_like(found, length, dtype=torch.int64)
    return found, none.scatter_reduce_(dim, places, positions, "amin")


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """`scatter` along the last axis of a sorted `index`."""
    return scatter(src, index, index.dim() - 1, out, dim_size, reduce)


def _rows_of(indptr: Tensor, length: int) -> Tensor:
    """The group of each row. Those outside all groups get one more, at the end."""
    rows = torch.arange(length, device=indptr.device).expand(*indptr.shape[:-1], length)
    found = torch.searchsorted(indptr.contiguous(), rows.to(indptr).contiguous(), right=True) - 1
    return found % indptr.shape[-1]


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Merges the runs of `src` between the bounds in the last axis of `indptr`."""
    dim, groups = indptr.dim() - 1, indptr.shape[-1] - 1
    index = _rows_of(indptr, src.shape[dim])
    if index.shape[:-1].numel() == 1:
        index = index.view(-1)
    found = scatter(src, index, dim, None, groups + 1, reduce).narrow(dim, 0, groups)
    return found.contiguous() if out is None else out.copy_(found)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Each row's group's value."""
    dim = index.dim() - 1
    shape = (*src.shape[:dim], index.shape[-1], *src.shape[dim + 1 :])
    found = src.gather(
        dim, index.view(*index.shape, *[1] * (src.dim() - index.dim())).expand(shape)
    )
    return found if out is None else out.copy_(found)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Each row's run's value."""
    length = int(indptr.max()) if out is None else out.shape[indptr.dim() - 1]
    return gather_coo(src, _rows_of(indptr, length), out)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of `scatter_softmax`."""
    places = _spread(index, src, dim % src.dim()).long()
    shifted = src - scatter(src.detach(), index, dim, None, dim_size, "max").gather(dim, places)
    return shifted - (scatter(shifted.exp(), index, dim, None, dim_size) + eps).log().gather(
        dim, places
    )


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """The softmax within each group."""
    return scatter_log_softmax(src, index, dim, 1e-30, dim_size).exp()


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """The logarithm of each group's sum of exponentials."""
    if out is not None:
        raise NotImplementedError("mmsparse stands in for torch_scatter, and has no out= here")
    tops = scatter(src.detach(), index, dim, None, dim_size, "max").nan_to_num(neginf=0)
    shifted = src - tops.gather(dim, _spread(index, src, dim % src.dim()).long())
    sums = scatter(shifted.exp(), index, dim, None, dim_size)
    filled = scatter(torch.ones_like(src), index, dim, None, dim_size) > 0
    return ((sums + eps).log() + tops).where(filled, 0)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Each group's standard deviation."""
    dim_size = dim_size if out is None else out.shape[dim]
    means = scatter(src, index, dim, None, dim_size, "mean")
    squares = (src - means.gather(dim, _spread(index, src, dim % src.dim()).long())).square()
    counts = scatter(torch.ones_like(src), index, dim, None, dim_size) - int(unbiased)
    return (scatter(squares, index, dim, out, dim_size) / (counts.clamp_min(1) + 1e-6)).sqrt()


def _coo_winners(src: Tensor, index: Tensor, *more: Any, **named: Any) -> tuple[Tensor, Tensor]:
    return _with_winners(src, index, index.dim() - 1, *more, **named)


def _csr_winners(src: Tensor, indptr: Tensor, reduce: str) -> tuple[Tensor, ...]:
    dim, groups = indptr.dim() - 1, indptr.shape[-1] - 1
    found = _coo_winners(src, _rows_of(indptr, src.shape[dim]), None, groups + 1, reduce=reduce)
    return tuple(one.narrow(dim, 0, groups) for one in found)


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """The index `src` in the shape of `other`."""
    return _spread(src, other, dim % other.dim())


segment_min_coo = partial(_coo_winners, reduce="min")
segment_max_coo = partial(_coo_winners, reduce="max")
segment_min_csr = partial(_csr_winners, reduce="min")
segment_max_csr = partial(_csr_winners, reduce="max")
scatter_sum = scatter_add = partial(scatter, reduce="sum")
scatter_mean, scatter_mul = partial(scatter, reduce="mean"), partial(scatter, reduce="mul")
scatter_min, scatter_max = (
    partial(_with_winners, reduce="min"),
    partial(_with_winners, reduce="max"),
)
segment_sum_csr = segment_add_csr = partial(segment_csr, reduce="sum")
segment_sum_coo = segment_add_coo = partial(segment_coo, reduce="sum")
segment_mean_csr = partial(segment_csr, reduce="mean")
segment_mean_coo = partial(segment_coo, reduce="mean")
