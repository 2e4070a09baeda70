"""Lists of class names, which match in any letter case."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


def check_classes(classes: Any) -> tuple[str, ...]:
    names = tuple(classes) if isinstance(classes, list | tuple) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"classes must be a list of names, not {classes!r}")
    if len({name.casefold() for name in names}) < len(names):
        raise ValueError(f"classes names a class twice: {classes!r}")
    return names


def class_indices(names: Iterable[str], classes: Sequence[str], owner: str) -> list[int]:
    """Where each of `names` stands in `classes`, in any letter case."""
    index = {name.casefold(): position for position, name in enumerate(classes)}
    names = list(names)
    for name in names:
        if str(name).casefold() not in index:
            raise ValueError(f"{owner}: unknown class {name!r}; there are {', '.join(classes)}")
    return [index[name.casefold()] for name in names]


def relabelling(source: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """For each name in `source`, its index in `classes` (in any letter case), or -1."""
    index = {name.casefold(): position for position, name in enumerate(classes)}
    return np.array([index.get(name.casefold(), -1) for name in source], np.int64)
