"""Putting labels and extra values into the points of a LAS or LAZ file."""

from collections.abc import Iterator

import numpy as np

from mmsparse.io import las
from mmsparse.io.copy_plan import CopyPlan, ValuesOf
from mmsparse.io.las_fields import DESCRIPTOR, EXTRA_TYPES, UNDESCRIBED, ExtraField, read_fields
from mmsparse.io.las_layout import Layout
from mmsparse.io.whole_numbers import check_labels_fit, whole_range

_LABEL_TYPE, _VALUE_TYPE = "<i4", "<f4"  # of new fields
_RANGE_BITS = {"minimum": 2, "maximum": 4}


class LabelledPoints:
    """The points of a copy. Making one refuses fields that the file cannot have.

    Attributes:
        point_bytes: Of a point of the copy.
        descriptors: Of the copy's extra bytes.
    """

    def __init__(self, layout: Layout, plan: CopyPlan) -> None:
        self.layout, self.fields = layout, read_fields(layout)
        names = [*self.fields.standard, *self.fields.extra]
        self._plan = plan.settled(layout.path, names, "classification")
        self._field = str(self._plan.field)
        self.point_bytes, self.descriptors = layout.point_bytes, self.fields.descriptors.copy()
        self._extra = [self._value_place(name) for name in self._plan.extra]
        self._target = None if self._field in self.fields.standard else self._label_place()
        if self.descriptors.nbytes > 0xFFFF:
            raise ValueError(f"{layout.path}: has too many extra bytes to describe another field")

    def _label_place(self) -> ExtraField:
        target = self.fields.extra.get(self._field) or self._add_field(self._field, _LABEL_TYPE)
        if target.scaling is not None:
            raise ValueError(
                f"{self.layout.path}: {self._field} is scaled, so it cannot hold labels"
            )
        return target

    def _value_place(self, name: str) -> ExtraField:
        if name not in self.fields.standard:
            target = self.fields.extra.get(name) or self._add_field(name, _VALUE_TYPE)
            if target.dtype.kind == "f" and target.scaling is None:
                return target
        raise ValueError(f"{self.layout.path}: has a field {name} that is not of plain floats")

    def _add_field(self, name: str, dtype: str) -> ExtraField:
        """At the end of the point. Readers find it only if all before it is described."""
        if len(name.encode()) > DESCRIPTOR["name"].itemsize:
            raise ValueError(
                f"{self.layout.path}: a LAS field has a name of at most 32 bytes, unlike {name}"
            )
        count = self.fields.undescribed if self.point_bytes == self.layout.point_bytes else 0
        names = [UNDESCRIBED] if count == 1 else [f"{UNDESCRIBED}_{at}" for at in range(count)]
        added = np.zeros(count + 1, DESCRIPTOR)
        added["name"] = [one.encode() for one in [*names, name]]
        added["options"][:-1] = 1  # byte by byte: laspy misreads a run of eight or more
        added["type"][-1] = EXTRA_TYPES.index(dtype) + 1
        self.descriptors = np.concatenate([self.descriptors, added])
        field = ExtraField(self.point_bytes, np.dtype(dtype), len(self.descriptors) - 1)
        self.point_bytes += field.dtype.itemsize
        return field

    def measure(self, values_of: ValuesOf) -> None:
        """Refuses labels that do not fit, and restates the ranges that descriptors give."""
        plan, step = self._plan, las.CHUNK_BYTES // 8
        parts = (values_of(slice(at, at + step)) for at in range(0, self.layout.count, step))
        ends = [[_ends(values) for values in (labels, *extra)] for labels, extra in parts]
        if not ends:
            return
        labels, *extra = np.concatenate(ends, axis=1)
        kept = plan.keep if self._target or plan.keep_from != self._field else ()
        labels = np.array([*labels, *kept]).astype(np.int64)
        self._check_fit(labels)
        for target, values in zip([self._target, *self._extra], [labels, *extra], strict=True):
            if target and target.descriptor < len(self.descriptors):
                _restate_range(self.descriptors[target.descriptor], target, values)

    def _check_fit(self, labels: np.ndarray) -> None:
        name, point_format = self._field, self.fields.point_format
        if self._target:
            bounds = whole_range(self._target.dtype)
        else:
            dimension = point_format.dimension_by_name(self.fields.standard[name])
            is_bits = dimension.dtype is None or dimension.num_bits < 8
            bounds = (0, int(dimension.max)) if is_bits else whole_range(dimension.dtype)
            name = f"{name} of point format {point_format.id}"
        check_labels_fit(self.layout.path, name, labels, *bounds)

    def chunks(self, values_of: ValuesOf) -> Iterator[np.ndarray]:
        """In arrays of (some points, bytes of one)."""
        layout, plan, done = self.layout, self._plan, 0
        for chunk in las.point_chunks(layout):
            labels, extra = values_of(slice(done, done + len(chunk)))
            done += len(chunk)
            classes = las.columns_of(layout, self.fields, chunk, [str(plan.keep_from)])
            labels = plan.with_kept(labels, classes)
            points = np.pad(chunk, [(0, 0), (0, self.point_bytes - layout.point_bytes)])
            for target, values in zip(self._extra, extra, strict=True):
                target.stored(points)[:] = values
            if self._target:
                self._target.stored(points)[:] = labels
            else:
                self._put_in_standard_field(points, labels)
            yield points

    def _put_in_standard_field(self, points: np.ndarray, labels: np.ndarray) -> None:
        standard, name = self.fields.standard_view(points), self.fields.standard[self._field]
        before = np.asarray(standard[name])
        if name == "classification":
            stays = np.asarray(standard["withheld"], bool)
            if self._plan.keep_noise:
                is_new = self.layout.point_format >= 6
                noise = [las.LOW_NOISE, las.HIGH_NOISE] if is_new else [las.LOW_NOISE]
                stays |= np.isin(before, noise)
            labels = np.where(stays, before, labels)
        standard[name] = labels.astype(before.dtype)


def _ends(values: np.ndarray) -> tuple[float, float]:
    """The least and the greatest that is a number."""
    return float(np.fmin.reduce(values)), float(np.fmax.reduce(values))


def _restate_range(descriptor: np.void, target: ExtraField, values: np.ndarray) -> None:
    for name, value in zip(_RANGE_BITS, _ends(values), strict=True):
        if descriptor["type"] and descriptor["options"] & _RANGE_BITS[name]:
            descriptor[name].view(f"<{target.dtype.kind}8")[target.element] = value
