"""Samples, the fields that they carry, and batches."""

from mmsparse.structures.batch import Batch
from mmsparse.structures.motion import (
    flip_sample,
    move_objects,
    scale_sample,
    shift_sample,
    turn_sample,
)
from mmsparse.structures.rows import join_rows, take_boxes, take_points
from mmsparse.structures.sample import Field, Sample, declare, fields_of

__all__ = [
    "Batch",
    "Field",
    "Sample",
    "declare",
    "fields_of",
    "flip_sample",
    "join_rows",
    "move_objects",
    "scale_sample",
    "shift_sample",
    "take_boxes",
    "take_points",
    "turn_sample",
]
