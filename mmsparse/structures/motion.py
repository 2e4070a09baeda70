"""Moving a sample's points and boxes, with all the vectors that go with them."""

from collections.abc import Iterator

import numpy as np

from mmsparse.structures.sample import Sample, fields_of, name_of
from mmsparse.utils.boxes import rotate, wrap_angle


def flip_sample(sample: Sample, axis: int) -> None:
    """Mirrors a sample.

    Args:
        sample: Gets new arrays.
        axis: 0 negates x, and 1 negates y.
    """
    if axis not in (0, 1):
        raise ValueError(f"axis must be 0 (x) or 1 (y), not {axis!r}")
    for _, _, axes in _vectors(sample):
        axes[axis] *= -1
    if len(boxes := sample.get("boxes", ())):
        boxes[:, 6] = wrap_angle((np.pi, 0.0)[axis] - boxes[:, 6])


def turn_sample(sample: Sample, angle: float) -> None:
    """Turns a sample about the z axis.

    Args:
        sample: Gets new arrays.
        angle: Radians, counter-clockwise.
    """
    for _, _, (x, y, *_) in _vectors(sample):
        x[...], y[...] = rotate(x, y, angle)
    if len(boxes := sample.get("boxes", ())):
        boxes[:, 6] = wrap_angle(boxes[:, 6] + angle)


def scale_sample(sample: Sample, factor: float) -> None:
    """Scales a sample about the origin. Directions keep their length.

    Args:
        sample: Gets new arrays.
        factor: Above 0.
    """
    for _, kind, axes in _vectors(sample):
        if kind != "direction":
            for values in axes:
                values *= factor
    if len(boxes := sample.get("boxes", ())):
        boxes[:, 3:6] *= factor


def shift_sample(sample: Sample, offset: np.ndarray) -> None:
    """Shifts a sample. Only positions move: directions and velocities stay.

    Args:
        sample: Gets new arrays.
        offset: (3,), along x, y and z.
    """
    for _, kind, axes in _vectors(sample):
        if kind == "position":
            for values, distance in zip(axes, offset, strict=False):
                values += distance


def move_objects(sample: Sample, boxes: np.ndarray, owners: np.ndarray) -> None:
    """Moves and turns each box to a new place, with its points.

    Args:
        sample: Gets new arrays.
        boxes: (G, 7), the sample's boxes with their new places and yaws.
        owners: (P,), the box that each point moves with, or -1.
    """
    before, moving = sample["boxes"], np.flatnonzero(owners >= 0)
    every_box = np.arange(len(boxes))
    rows_and_boxes = {"point": (moving, owners[moving]), "box": (every_box, every_box)}
    for per, kind, axes in _vectors(sample):
        if per == "sample":
            continue
        rows, box = rows_and_boxes[per]
        shape = (7, len(rows)) + (1,) * (axes[0].ndim - 1)  # a row may hold several vectors
        old, new = (one.take(box, 0).T.reshape(shape) for one in (before, boxes))
        parts = [values[rows] for values in axes]
        if kind == "position":
            parts = [values - old[axis] for axis, values in enumerate(parts)]
        parts[:2] = rotate(parts[0], parts[1], new[6] - old[6])
        for axis, values in enumerate(parts):
            axes[axis][rows] = new[axis] + values if kind == "position" else values
    sample["boxes"] = boxes


def _vectors(sample: Sample) -> Iterator[tuple[str, str, list[np.ndarray]]]:
    """What each vector belongs to, its kind, and views of its x, y and perhaps z to write to."""
    for key, field in fields_of(sample).items():
        if not field.vector or not sample[key].size:
            continue
        if sample[key].dtype.kind != "f":
            raise ValueError(
                f"{key} of {name_of(sample)} holds vectors, so it must be floating point, not "
                f"{sample[key].dtype}"
            )
        array = sample[key] = sample[key].copy()  # another field may be a view of it
        for columns, kind in field.vectors(array.shape[-1]).items():
            # Column by column, as numpy is slow on rows of three.
            yield field.per, kind, [array[..., column] for column in columns]
