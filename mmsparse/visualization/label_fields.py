"""Which field of a cloud holds its labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmsparse import io
from mmsparse.io.whole_numbers import is_whole
from mmsparse.visualization.nearby import agreed
from mmsparse.visualization.predictions import cloud_predicted, is_prediction


def varies(values: np.ndarray) -> bool:
    return bool((values != values[:1]).any())


def label_field(path: Path, cloud: io.PointCloud) -> str | None:
    """The field that has a usual name for labels. Those that differ are a ValueError."""
    fields = [name for name in io.LABEL_FIELDS if name in cloud.fields]
    if not fields and is_prediction(path):  # labels are added last
        return next((name for name in reversed(cloud.fields) if _are_labels(cloud, name)), None)
    varied = [name for name in fields if varies(cloud.fields[name])]
    return _one_field(path, cloud, varied or fields[:1])


def added_field(path: Path, prediction: io.PointCloud) -> str | None:
    """The field of labels that `predict` added, if the cloud that it copied is still there."""
    source = cloud_predicted(path)
    if source is None or not source.is_file() or source.suffix != path.suffix:
        return None
    known = io.read_points(source).fields
    added = [name for name in prediction.fields if name not in known]
    return _one_field(path, prediction, [name for name in added if _are_labels(prediction, name)])


def changed_field(path: Path, copy: io.PointCloud, other: io.PointCloud) -> str | None:
    """The field of labels that a copy of a cloud has added or changed."""
    added = [name for name in copy.fields if name not in other.fields]
    changed = [
        name
        for name, values in copy.fields.items()
        if name in added
        or not np.array_equal(values, other.fields[name], equal_nan=values.dtype.kind == "f")
    ]
    usual = [name for name in changed if name in io.LABEL_FIELDS]
    whole = [name for name in changed if _are_labels(copy, name)]
    return _one_field(path, copy, usual or [name for name in whole if name in added] or whole)


def labels_in(path: Path, cloud: io.PointCloud, field: str) -> np.ndarray:
    """(N,) whole numbers or names."""
    if field not in cloud.fields:
        fields = ", ".join(cloud.fields) or "none"
        raise ValueError(f"{path}: has no field {field}; besides x, y and z it has {fields}")
    if not _are_labels(cloud, field):
        raise ValueError(f"{path}: its field {field} holds fractions, not labels")
    labels = cloud.fields[field]
    if labels.dtype.kind == "f":
        return np.where(np.isfinite(labels), labels, -1).astype(np.int64)
    return labels


def _are_labels(cloud: io.PointCloud, field: str) -> bool:
    values = cloud.fields[field]
    return values.dtype.kind != "f" or bool(is_whole(values[np.isfinite(values)]).all())


def _one_field(path: Path, cloud: io.PointCloud, fields: Sequence[str]) -> str | None:
    columns = {f"the field {name} of {path}": cloud.fields[name] for name in fields}
    return fields[0] if agreed(columns, np.array_equal, "--field NAME") else None
