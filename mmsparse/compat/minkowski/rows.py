"""What sparse tensors and fields share: rows of features, named by a key in a manager."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .enums import SparseTensorQuantizationMode
from .key import CoordinateMapKey
from .manager import CoordinateManager, default_manager, required

MAX_LISTED_ITEMS = 65_536

Self = TypeVar("Self", bound="Rows")
Binary = Callable[[Tensor, Tensor], Tensor]


class _Mismatch(ValueError, AssertionError):
    """MinkowskiEngine asserts that tensors belong together, and its examples catch that."""


class Rows:
    _is_field = False
    _F: Tensor
    _key: CoordinateMapKey
    _manager: CoordinateManager
    quantization_mode = SparseTensorQuantizationMode.RANDOM_SUBSAMPLE

    def _begin(
        self,
        features: Tensor,
        coordinates: Tensor | None,
        key: CoordinateMapKey | None,
        manager: CoordinateManager | None,
        device: Any,
    ) -> Tensor | None:
        """Checks what a constructor was given. Returns the coordinates that need inserting."""
        if not isinstance(features, Tensor):
            raise TypeError(f"features must be a torch.Tensor, got {type(features).__name__}")
        if (coordinates is None) == (key is None):
            raise ValueError("give either coordinates, or a key with its coordinate_manager")
        self._F = features = features if device is None else features.to(device)
        if key is not None:
            self._key, self._manager = key, required(manager)
            rows = self._manager._rows(key._value, self._is_field)
            if features.device != rows.device:
                raise ValueError(f"features are on {features.device}, their key's on {rows.device}")
        elif not isinstance(coordinates, Tensor):
            raise TypeError(f"coordinates must be a torch.Tensor, got {type(coordinates).__name__}")
        elif coordinates.dim() != 2:
            raise ValueError(f"coordinates must be (N, 1 + D), got {tuple(coordinates.shape)}")
        else:
            rows = coordinates = coordinates.to(features.device)
            self._manager = default_manager(rows.shape[1] - 1) if manager is None else manager
        if features.dim() != 2 or features.shape[0] != rows.shape[0]:
            raise ValueError(
                f"features must have shape ({len(rows)}, C), one row for each coordinate, got"
                f" {tuple(features.shape)}"
            )
        return coordinates

    @classmethod
    def _of(
        cls: type[Self], features: Tensor, key: CoordinateMapKey, manager: CoordinateManager
    ) -> Self:
        """Takes its arguments on trust."""
        new = object.__new__(cls)
        new._F, new._key, new._manager = features, key, manager
        return new

    def _with(self: Self, features: Tensor) -> Self:
        """Other features on the same rows, taken on trust."""
        new = object.__new__(type(self))
        new._F, new._key, new._manager = features, self._key, self._manager
        return new

    @property
    def _count(self) -> Tensor | None:
        """In a CUDA graph, (1,) int32: the rows in use."""
        return self._manager._at(self._key._value).count if self._manager._padded else None

    def _row_by_row(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """`function(features, *arguments)`. A graph's spare rows add nothing to its gradients."""
        if not self._manager._padded:
            return function(self._F, *arguments)
        sites = self._manager._at(self._key._value)
        return sites.apply_to_rows(lambda rows: function(rows, *arguments), self._F)

    @property
    def F(self) -> Tensor:
        return self._F

    @property
    def C(self) -> Tensor:
        return self._manager._rows(self._key._value, self._is_field)

    features = F
    coordinates = _C = C

    @property
    def coordinate_manager(self) -> CoordinateManager:
        return self._manager

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        return self._key

    @property
    def D(self) -> int:
        return self._manager.D

    dimension = _D = D

    @property
    def tensor_stride(self) -> list[int]:
        return self._key.get_tensor_stride()

    @property
    def shape(self) -> torch.Size:
        return self._F.shape

    def size(self, dim: int | None = None) -> Any:
        return self._F.size() if dim is None else self._F.size(dim)

    def __len__(self) -> int:
        return self._F.shape[0]

    @property
    def dtype(self) -> torch.dtype:
        return self._F.dtype

    @property
    def device(self) -> torch.device:
        return self._F.device

    def get_device(self) -> int:
        return self._F.get_device()

    @property
    def requires_grad(self) -> bool:
        return self._F.requires_grad

    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        self._F.requires_grad_(requires_grad)
        return self

    def float(self: Self) -> Self:
        self._F = self._F.float()
        return self

    def double(self: Self) -> Self:
        self._F = self._F.double()
        return self

    def detach(self: Self) -> Self:
        self._F = self._F.detach()
        return self

    @property
    def decomposition_permutations(self) -> list[Tensor]:
        """The rows of batch items 0, 1 and so on. An item that is absent has none."""
        indices, rows = self._manager._item_rows(self._key._value, self._is_field)
        items = dict(zip(indices.tolist(), rows, strict=True))
        if outside := [index for index in items if not 0 <= index < MAX_LISTED_ITEMS]:
            raise ValueError(
                f"batch index {outside[0]} has no place in a list of items, which takes 0 to"
                f" {MAX_LISTED_ITEMS - 1:,}; use features_at and coordinates_at"
            )
        return [items.get(index, indices[:0]) for index in range(max(items, default=-1) + 1)]

    _batchwise_row_indices = decomposition_permutations

    @property
    def decomposed_coordinates(self) -> list[Tensor]:
        return [self.C[rows, 1:] for rows in self.decomposition_permutations]

    @property
    def decomposed_features(self) -> list[Tensor]:
        return [self._F[rows] for rows in self.decomposition_permutations]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[Tensor], list[Tensor]]:
        items = self.decomposition_permutations
        return [self.C[rows, 1:] for rows in items], [self._F[rows] for rows in items]

    def coordinates_at(self, batch_index: int) -> Tensor:
        return self.C[self.C[:, 0] == batch_index, 1:]

    def features_at(self, batch_index: int) -> Tensor:
        return self._F[self.C[:, 0] == batch_index]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[Tensor, Tensor]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    def _is_beside(self, other: "Rows") -> bool:
        """Whether `other`, which must be of this kind and manager, has the same key."""
        if not isinstance(other, Rows) or other._is_field is not self._is_field:
            raise TypeError(f"cannot combine a {type(self).__name__} and a {type(other).__name__}")
        if other._manager is not self._manager:
            raise _Mismatch(
                "these tensors have different coordinate managers; make one with the other's"
                " coordinate_manager, or use SparseTensorOperationMode.SHARE_COORDINATE_MANAGER"
            )
        return other._key._name == self._key._name

    def _aligned(self, other: "Rows", who: str) -> Tensor:
        """The features of `other`, which must have the same rows."""
        if not self._is_beside(other):
            raise ValueError(f"{who} needs tensors on one key, got {self._key} and {other._key}")
        return other._F

    def _combine(self: Self, other: Any, op: Binary) -> Self:
        if isinstance(other, Rows):
            return self._with(op(self._F, self._aligned(other, "arithmetic")))
        features = op(self._F, other)
        if features.shape[:-1] != self._F.shape[:-1]:
            raise ValueError(f"features {tuple(self.shape)} would become {tuple(features.shape)}")
        return self._with(features)

    def _update(self: Self, other: Any, op: Binary) -> Self:
        if isinstance(other, Rows):
            other = self._aligned(other, "in-place arithmetic")
        op(self._F, other)
        return self

    def __add__(self: Self, other: Any) -> Self:
        return self._combine(other, operator.add)

    def __sub__(self: Self, other: Any) -> Self:
        return self._combine(other, operator.sub)

    def __mul__(self: Self, other: Any) -> Self:
        return self._combine(other, operator.mul)

    def __truediv__(self: Self, other: Any) -> Self:
        return self._combine(other, operator.truediv)

    __radd__, __rmul__ = __add__, __mul__

    def __iadd__(self: Self, other: Any) -> Self:
        return self._update(other, Tensor.add_)

    def __isub__(self: Self, other: Any) -> Self:
        return self._update(other, Tensor.sub_)

    def __imul__(self: Self, other: Any) -> Self:
        return self._update(other, Tensor.mul_)

    def __itruediv__(self: Self, other: Any) -> Self:
        return self._update(other, Tensor.div_)

    def __neg__(self: Self) -> Self:
        return self._with(-self._F)

    def __pow__(self: Self, power: Any) -> Self:
        return self._combine(power, operator.pow)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(\n  coordinates={self.C}\n  features={self._F}\n"
            f"  key={self._key}\n  spatial dimension={self.D})"
        )


def not_sparse(who: object, given: object, wanted: str = "a SparseTensor") -> TypeError:
    return TypeError(f"{type(who).__name__} takes {wanted}, got {type(given).__name__}")


def not_rows(who: object, given: object) -> TypeError:
    return not_sparse(who, given, "a SparseTensor or a TensorField")
