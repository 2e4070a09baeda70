"""The name of a set of sites within its manager."""

from collections.abc import Sequence

from ...sparse.kernel_spec import per_axis

Stride = tuple[int, ...]
Name = tuple[Stride, str]  # the value of a key that is set


class CoordinateMapKey:
    """`CoordinateMapKey(1 + D)`, unset, or `CoordinateMapKey(tensor_stride, string_id)`."""

    def __init__(self, size_or_stride: int | Sequence[int], string_id: str = "") -> None:
        self._name: Name | None = None
        if isinstance(size_or_stride, int):
            self._columns = size_or_stride
        else:
            self._columns = 1 + len(size_or_stride)
            self.set_key(size_or_stride, string_id)

    @classmethod
    def _of(cls, name: Name) -> "CoordinateMapKey":
        key = object.__new__(cls)
        key._name, key._columns = name, 1 + len(name[0])
        return key

    @property
    def _value(self) -> Name:
        if self._name is None:
            raise ValueError("this CoordinateMapKey is not set")
        return self._name

    def is_key_set(self) -> bool:
        return self._name is not None

    def set_key(self, tensor_stride: Sequence[int], string_id: str = "") -> None:
        self._name = per_axis("tensor_stride", tensor_stride, self._columns - 1, 0), string_id

    def get_key(self) -> tuple[list[int], str]:
        return self.get_tensor_stride(), self._value[1]

    def get_tensor_stride(self) -> list[int]:
        return list(self._value[0])

    def get_coordinate_size(self) -> int:
        return self._columns

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CoordinateMapKey):
            return NotImplemented
        return self._name == other._name and self._columns == other._columns

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        if self._name is None:
            return f"CoordinateMapKey({self._columns})"
        return f"CoordinateMapKey({list(self._name[0])}, {self._name[1]!r})"


def dictated(out_key: CoordinateMapKey | None) -> Name | None:
    """The output sites that the caller of a Function asks for, if any."""
    return None if out_key is None else out_key._name


def report(out_key: CoordinateMapKey | None, name: Name) -> None:
    """Tells the caller of a Function, through the unset key it gave, where the result lies."""
    if out_key is not None and out_key._name is None:
        out_key.set_key(*name)
