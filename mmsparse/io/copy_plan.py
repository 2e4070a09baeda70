"""What a labelled copy gets, whatever its format."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mmsparse.io.fields import AXES, LABEL_FIELDS, plain_name

# For some of a cloud's points, their labels and the values of each extra field in the plan's order.
ValuesOf = Callable[[slice], tuple[np.ndarray, list[np.ndarray]]]


@dataclass(frozen=True)
class CopyPlan:
    """The options of `write_point_labels`. `extra` has only the names."""

    field: str | None = None
    keep: tuple[int, ...] = ()
    keep_from: str | None = None
    keep_noise: bool = True
    extra: tuple[str, ...] = ()

    def settled(self, source: Path, columns: Collection[str], own: str | None = None) -> "CopyPlan":
        """With every field by our name for it. `own` is the format's field of labels, if any."""
        own = own or next((name for name in LABEL_FIELDS if name in columns), "label")
        field, *extra = (
            _new_name(source, columns, name)
            for name in (own if self.field is None else self.field, *self.extra)
        )
        if len({field, *extra}) <= len(extra):
            raise ValueError(f"{source}: {', '.join([field, *extra])} must be different fields")
        keep_from = plain_name(self.keep_from or own)
        if self.keep and keep_from not in columns:
            raise ValueError(f"{source}: has no field {keep_from}, so it has no classes to keep")
        return replace(self, field=field, keep_from=keep_from, extra=tuple(extra))

    def with_kept(self, labels: np.ndarray, columns: Mapping[str, np.ndarray]) -> np.ndarray:
        """(N,) int64: `labels`, but the source's class where that is one to keep."""
        labels = labels.astype(np.int64)
        if self.keep:
            before = columns[str(self.keep_from)]
            stays = np.isin(before, self.keep)
            labels[stays] = before[stays]
        return labels


def _new_name(source: Path, columns: Collection[str], field: str) -> str:
    name = plain_name(field)
    if name in AXES or not (name in columns or re.fullmatch(r"[a-z]\w*", name, re.ASCII)):
        raise ValueError(f"{source}: {field!r} cannot name a field")
    return name
