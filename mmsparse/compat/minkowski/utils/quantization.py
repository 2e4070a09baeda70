"""From points to distinct cells."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....ops.sparse.coords import unique_coords
from ..sites import as_int32


def as_tensor(name: str, array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{name} must be a numpy array or a tensor, got {type(array).__name__}")
    return torch.from_numpy(array.copy())  # which may be read-only, or have negative strides


def _cells(points: Tensor, size: Any) -> Tensor:
    if size is None:
        return as_int32(points)
    sizes = torch.as_tensor(size, dtype=torch.float64, device="cpu").flatten()
    if len(sizes) not in (1, points.shape[1]) or not (sizes > 0).all():
        raise ValueError(f"quantization_size must be 1 or {points.shape[1]} positive, got {size}")
    points = points if points.is_floating_point() else points.double()
    return as_int32(points / sizes.to(points))


def sparse_quantize(
    coordinates: Any,  # (N, D)
    features: Any = None,  # (N, ...)
    labels: Any = None,  # (N,)
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Any = "cpu",
) -> Any:
    """Keeps the first point of each cell. A cell whose labels disagree gets `ignore_label`.

    Returns the cells, then whichever of features, labels, index and inverse apply.
    """
    points = as_tensor("coordinates", coordinates)
    if points.dim() != 2 or not points.shape[1]:
        raise ValueError(f"coordinates must have shape (N, D), got {tuple(points.shape)}")
    if return_inverse and not return_index and not return_maps_only:
        raise ValueError("return_inverse needs return_index")
    for name, given in (("features", features), ("labels", labels)):
        if given is not None and len(given) != len(points):
            raise ValueError(f"there are {len(points)} coordinates, but {len(given)} {name}")
    cells = _cells(points.to(device) if device != "cpu" else points, quantization_size)
    _, first, inverse = unique_coords(cells.repeat(1, 2) if cells.shape[1] == 1 else cells)

    def result(tensor: Tensor) -> Any:
        numpy = labels is not None and isinstance(coordinates, np.ndarray)
        return tensor.cpu().numpy() if numpy else tensor

    if return_maps_only:
        return (result(first), result(inverse)) if return_inverse else result(first)
    results = [result(cells[first])]
    if isinstance(features, Tensor):
        results.append(features[first.to(features.device)])
    elif features is not None:
        results.append(np.asarray(features)[first.cpu().numpy()])
    if labels is not None:
        given = as_tensor("labels", labels).to(first.device)
        if given.numel() != len(given):
            raise ValueError(f"labels must have shape (N,), got {tuple(given.shape)}")
        given = given.flatten()
        if not given.is_signed():  # so that ignore_label does not wrap around
            given = given.long()
        kept = given[first]
        kept[inverse[given != kept[inverse]]] = ignore_label
        results.append(result(kept))
    results += [result(first)] * return_index + [result(inverse)] * return_inverse
    return results[0] if len(results) == 1 else tuple(results)


def unique_coordinate_map(coordinates: Tensor, tensor_stride: Any = 1) -> tuple[Tensor, Tensor]:
    """The first row of each distinct site of (N, 1 + D) `coordinates`, and each row's site."""
    return unique_coords(as_int32(coordinates))[1:]


def ravel_hash_vec(arr: np.ndarray) -> np.ndarray:
    """(N,) uint64: the place of each of (N, D) cells in the smallest grid around them."""
    cells = (arr - arr.min(0)).astype(np.int64)
    return np.ravel_multi_index(tuple(cells.T), tuple(cells.max(0) + 1)).astype(np.uint64)


def fnv_hash_vec(arr: np.ndarray) -> np.ndarray:
    """(N,) uint64: the FNV-1 hash of each of (N, D) cells."""
    keys = np.full(len(arr), 0xCBF29CE484222325, np.uint64)
    for column in arr.astype(np.int64).astype(np.uint64).T:
        keys = keys * np.uint64(0x100000001B3) ^ column
    return keys
