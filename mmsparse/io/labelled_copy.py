"""Writing a cloud again, with labels."""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from mmsparse.io import arrays, delimited, las_copy, pcd, ply
from mmsparse.io.cloud import Columns, make_cloud
from mmsparse.io.copy_plan import CopyPlan, ValuesOf
from mmsparse.io.las import is_las
from mmsparse.io.las_labels import LabelledPoints
from mmsparse.io.las_layout import read_layout
from mmsparse.io.points import READERS, TEXT_SUFFIXES, read_columns
from mmsparse.io.scene_folders import is_scene
from mmsparse.io.whole_numbers import check_labels_fit, is_whole
from mmsparse.utils.files import StrPath, atomic_write

# Each copies a source into a file, with these values (one for each row) in a field. A new field
# holds floats or whole numbers, as the values do.
_WRITERS: dict[str, Callable[[Path, BinaryIO, str, np.ndarray], None]] = {
    ".ply": ply.write,
    ".pcd": pcd.write,
    ".npy": arrays.write_npy,
    ".npz": arrays.write_npz,
    **dict.fromkeys(TEXT_SUFFIXES, delimited.write),
}


def labelled_suffix(source: StrPath) -> str:
    """Gives the suffix that `write_point_labels` needs for a cloud's labels.

    Args:
        source: The cloud's path.

    Returns:
        Its own suffix; ".label" for a `.bin` scan, which has no room for labels; or ".ply" for an
        E57 file or a scene of Pointcept's, whose points and fields are written anew.
    """
    suffix = Path(source).suffix
    if _is_written_anew(Path(source)):
        return ".ply"
    return ".label" if suffix.lower() == ".bin" else suffix


def labelled_side_files(source: StrPath, destination: StrPath) -> list[Path]:
    """Lists the other files that `write_point_labels` would write.

    They are copies of the `.wdp` or `.wdz` files that hold the waveforms of a LAS or LAZ source.

    Args:
        source: The cloud.
        destination: Its labelled copy.

    Returns:
        Their paths, beside `destination`. Most clouds have none.
    """
    return list(_side_files(Path(source), Path(destination)))


def write_point_labels(
    source: StrPath,
    destination: StrPath,
    labels: Any,
    field: str | None = None,
    *,
    keep: Collection[int] = (),
    keep_from: str | None = None,
    keep_noise: bool = True,
    extra: Mapping[str, Any] | None = None,
    width: int | None = None,
) -> None:
    """Copies a cloud with labels in one field. All else is kept, non-finite rows too.

    Args:
        source: The cloud. It is never written to.
        destination: A file with its `labelled_suffix`, or a `.label` file for the labels alone.
        labels: (N,) whole numbers, one for each point of `read_points(source, width)`.
        field: Replaced or added. By default the cloud's own field of labels, or else `label`.
        keep: Points that have one of these classes in the source get it in place of their label.
        keep_from: The field with those classes, by default the cloud's own field of labels.
        keep_noise: Whether points classed as noise keep their class, where labels go to the
            `classification` of a LAS or LAZ file. Withheld points always keep theirs.
        extra: More fields to add or replace, as floats: (N,) numbers for each name.
        width: How many values a point has in a `.bin` scan, as for `read_points`.
    """
    source, destination, extra = Path(source), Path(destination), extra or {}
    check_not_input(source, destination)
    plan = CopyPlan(field, tuple(keep), keep_from, keep_noise, tuple(extra))
    if is_las(source) and is_las(destination):
        # Every point of a LAS file is finite, so its header has their count.
        labels, more = _checked_values(source, labels, extra, read_layout(source).count)
        write_las_copy(source, destination, plan, lambda at: (labels[at], [v[at] for v in more]))
        return
    columns, kind = read_columns(source, width), destination.suffix.lower()
    same_format = (
        READERS.get(kind) is READERS[".ply" if _is_written_anew(source) else source.suffix.lower()]
    )
    if kind != ".label" and not (kind in _WRITERS and same_format):
        raise ValueError(
            f"{destination}: the labels of {source} go in a {labelled_suffix(source)} file"
        )
    if extra:
        _check_has_names(source, kind)
    plan, finite = plan.settled(source, columns), make_cloud(source, columns).kept
    labels, more = _checked_values(source, labels, extra, int(finite.sum()))
    if keep:
        labels = plan.with_kept(labels, {str(plan.keep_from): columns[str(plan.keep_from)][finite]})
    labels = labels.astype(np.int64)
    if kind == ".label":
        values = _for_every_row(labels, finite, None)
        check_labels_fit(destination, "a .label file", values, 0, 0xFFFF)
        with atomic_write(destination) as file:
            file.write(values.astype("<u4").tobytes())
        return
    for name in plan.extra:
        if name in columns and columns[name].dtype.kind != "f" and kind not in TEXT_SUFFIXES:
            raise ValueError(f"{source}: has a field {name} that is not of plain floats")
    # The labels come last, which is where `show` looks for them.
    new = zip([*plan.extra, str(plan.field)], [*more, labels], strict=True)
    if _is_written_anew(source):
        ply.write_new(destination, {n: values[finite] for n, values in columns.items()} | dict(new))
        return
    _write_fields(
        source, destination, {n: _for_every_row(v, finite, columns.get(n)) for n, v in new}
    )


def check_plan(source: Path, plan: CopyPlan) -> None:
    """Refuses what a cloud's format, or the header of a LAS or LAZ file, rules out."""
    try:
        layout = read_layout(source) if is_las(source) else None
    except (OSError, ValueError):
        return  # whoever reads it reports that
    if layout:
        LabelledPoints(layout, plan)
    elif source.exists():
        _check_has_names(source, labelled_suffix(source).lower())


def write_las_copy(source: Path, destination: Path, plan: CopyPlan, values_of: ValuesOf) -> None:
    """As `write_point_labels` for LAS and LAZ, with values that need not be in memory at once."""
    points = LabelledPoints(read_layout(source), plan)
    missing = {}
    for copy, original in _side_files(source, destination).items():
        if not os.path.lexists(copy):
            missing[copy] = original
        elif not (copy.is_file() and filecmp.cmp(original, copy, shallow=False)):
            raise ValueError(
                f"{copy}: is in the way of the waveforms in {original}, and differs from them. "
                "Move it, or choose another destination"
            )
    with atomic_write(destination) as file:
        las_copy.write(points, values_of, file, compress=destination.suffix.lower() == ".laz")
        for copy, original in missing.items():
            with open(original, "rb") as waveforms, atomic_write(copy) as side_file:
                shutil.copyfileobj(waveforms, side_file)


def check_not_input(source: StrPath, destination: StrPath) -> None:
    """Refuses a destination that is the source under any name."""
    # realpath as well: `missing/../cloud` does not exist until its folders have been made.
    resolved = os.path.realpath(destination)
    if os.path.exists(resolved) and os.path.samefile(source, resolved):
        raise ValueError(f"{destination}: would overwrite the input {source}")


def _is_written_anew(source: Path) -> bool:
    """E57 has no standard field for labels, and a scene is several files."""
    return source.suffix.lower() == ".e57" or is_scene(source)


def _check_has_names(source: Path, kind: str) -> None:
    if kind == ".label" or (kind == ".npy" and not arrays.has_names(source)):
        raise ValueError(
            f"{source}: a {'.label file' if kind == '.label' else 'plain array'} has no named "
            "fields, so it takes nothing but the labels. Use a format such as LAZ, PLY or .npz"
        )


def _for_every_row(values: np.ndarray, finite: np.ndarray, before: np.ndarray | None) -> np.ndarray:
    """Rows that are not `finite` keep what they had, or get 0."""
    if finite.all():
        return values
    if before is None or before.dtype.kind not in "biuf":
        before = np.zeros(len(finite), values.dtype)
    filled = before.astype(np.result_type(before, values))
    filled[finite] = values
    return filled


def _write_fields(source: Path, destination: Path, fields: Columns) -> None:
    """A writer puts one field in, so each but the first copies the copy before it."""
    write = _WRITERS[destination.suffix.lower()]
    *others, last = fields.items()
    with atomic_write(destination) as file, ExitStack() as copies:
        current = source
        try:
            for field, values in others:
                step = copies.enter_context(tempfile.NamedTemporaryFile(suffix=source.suffix))
                write(current, cast(BinaryIO, step), field, values)
                step.flush()
                current = Path(step.name)
            write(current, file, *last)
        except ValueError as error:
            raise ValueError(str(error).replace(str(current), str(source))) from error


def _side_files(source: Path, destination: Path) -> dict[Path, Path]:
    """The original of each. A copy that differs from its source only in suffix shares them."""
    if not (is_las(source) and is_las(destination)):
        return {}
    return {
        copy: original
        for original in las_copy.waveform_files(source)
        if os.path.realpath(copy := destination.with_suffix(original.suffix))
        != os.path.realpath(original)
    }


def _checked_values(
    source: Path, labels: Any, extra: Mapping[str, Any], count: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    labels, more = np.asarray(labels), [np.asarray(one, np.float32) for one in extra.values()]
    names = ["the labels", *(f"the values of {name}" for name in extra)]
    for name, values in zip(names, [labels, *more], strict=True):
        if values.shape != (count,):
            raise ValueError(f"{source}: has {count:,} points, but {name} are {values.shape}")
    if labels.dtype.kind not in "biuf" or not is_whole(labels).all():
        raise ValueError(f"{source}: labels must be whole numbers")
    return labels, more
