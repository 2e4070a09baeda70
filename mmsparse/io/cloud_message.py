"""The points of a `sensor_msgs/PointCloud2`, or of an array that a driver made of one."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.io.cloud import Columns, PointCloud, make_cloud
from mmsparse.io.fields import AXES, field_names
from mmsparse.io.limits import MAX_COLUMNS, check_claim
from mmsparse.io.pcd import with_colours
from mmsparse.io.records import PADDING

DATATYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "?"), 1))


def cloud_of_message(where: Path, message: Any) -> PointCloud:
    """Fields may lie in any order, with gaps between them and between rows."""
    height, width, step = message.height, message.width, message.point_step
    check_claim(where, height * width, step, len(message.data))
    # Many senders leave row_step at 0, or at what it was before they dropped points.
    padded = width * step < message.row_step and height * message.row_step <= len(message.data)
    strides = (message.row_step if padded else width * step, step)
    if sum(field.count for field in message.fields) > MAX_COLUMNS:
        raise ValueError(f"{where}: more than the limit of {MAX_COLUMNS:,} values a point")
    names, values = [], []
    for field in (field for field in message.fields if field.name != PADDING):
        if field.datatype not in DATATYPES:
            raise ValueError(f"{where}: field {field.name[:40]} has datatype {field.datatype}")
        dtype = np.dtype((">" if message.is_bigendian else "<") + DATATYPES[field.datatype])
        count = field.count or 1
        if height * width and field.offset + count * dtype.itemsize > step:
            raise ValueError(f"{where}: field {field.name[:40]} ends past a point's {step} bytes")
        for index in range(count):
            names.append(field.name if count == 1 else f"{field.name}_{index}")
            start = field.offset + index * dtype.itemsize
            grid = np.ndarray((height, width), dtype, message.data[start:], strides=strides)
            values.append(grid.astype(dtype.newbyteorder("=")).reshape(-1))
    if not names and height * width:
        raise ValueError(f"{where}: has no field x, y, z, nor any other")
    if not names:
        names, values = list(AXES), list(np.zeros((3, 0)))
    return _without_misses(make_cloud(where, driver_columns(zip(names, values, strict=True))))


def driver_columns(fields: Iterable[tuple[str, np.ndarray]]) -> Columns:
    """Under our names, and with the colours unpacked."""
    names, values = zip(*fields, strict=True)
    columns = dict(zip(field_names(names), values, strict=True))
    return with_colours(columns, {name: one.itemsize for name, one in columns.items()})


def _without_misses(cloud: PointCloud) -> PointCloud:
    """Drivers put a beam that met nothing at (0, 0, 0)."""
    x, y, z = (cloud.xyz != 0).T
    if (returned := x | y | z).all():
        return cloud
    kept = cloud.kept.copy()
    kept[kept] = returned
    fields = {name: values[returned] for name, values in cloud.fields.items()}
    return PointCloud(cloud.xyz[returned], fields, kept)
