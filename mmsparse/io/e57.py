"""E57 files of terrestrial scanners. All their scans make one cloud, in the file's frame."""

import re
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.io.cloud import Columns
from mmsparse.io.fields import AXES, COLOURS, NORMAL, field_names
from mmsparse.io.limits import MAX_COLUMNS, blaming, check_claim, check_file
from mmsparse.io.poses import pose_of

_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_STATES = ("cartesianInvalidState", "sphericalInvalidState")
_FLAGGED = {
    "isIntensityInvalid": ("intensity",),
    "isColorInvalid": ("colorRed", "colorGreen", "colorBlue"),
    "isTimeStampInvalid": ("timeStamp",),
}
_CHUNK = 1 << 20  # points, so that a false count sets aside no memory


def read(path: Path) -> Columns:
    """Invalid points have NaN for x, y and z. With several scans, `scan` counts them from 0."""
    check_file(path)
    try:
        from pye57 import libe57
    except ImportError as error:
        raise ImportError(f"E57 files need pye57 ({error}): pip install 'mmsparse[e57]'") from error
    with blaming(path, "an E57 file"):
        try:
            with closing(libe57.ImageFile(str(path), "r")) as file:
                nodes = file.root()["data3D"]
                scans = [nodes[index] for index in range(len(nodes))]
                check_claim(path, sum(scan["points"].childCount() for scan in scans), 0)
                parts = [_placed(path, scan, _stored(path, libe57, file, scan)) for scan in scans]
        except libe57.E57Exception as error:  # its other lines are for its own developers
            raise OSError(str(error).partition("\n")[0]) from error
    return _joined(parts)


def _stored(path: Path, libe57: Any, file: Any, scan: Any) -> Columns:
    """A scan's fields of numbers, by the file's own names."""
    points = scan["points"]
    prototype = libe57.StructureNode(points.prototype())
    nodes = (prototype[index] for index in range(prototype.childCount()))
    types = {node.elementName(): dtype for node in nodes if (dtype := _type_of(libe57, node))}
    if len(types) > MAX_COLUMNS:
        raise ValueError(f"{path}: more than the limit of {MAX_COLUMNS:,} values a point")
    check_claim(path, count := points.childCount(), sum(t.itemsize for t in types.values()))
    chunks = {name: [np.zeros(0, dtype)] for name, dtype in types.items()}
    if count:
        size = min(count, _CHUNK)
        arrays, buffers = {name: np.empty(size) for name in types}, libe57.VectorSourceDestBuffer()
        for name, array in arrays.items():
            buffers.append(libe57.SourceDestBuffer(file, name, array, size, True, True))
        with closing(points.reader(buffers)) as reader:
            while got := reader.read():
                count -= got
                for name, array in arrays.items():
                    chunks[name].append(array[:got].astype(types[name]))
    if count:
        raise ValueError(f"{path}: truncated: a scan lacks {count:,} of its points")
    return {name: np.concatenate(chunks.pop(name)) for name in types}


def _type_of(libe57: Any, node: Any) -> np.dtype | None:
    if isinstance(node, libe57.IntegerNode):
        ends = (np.min_scalar_type(end) for end in (node.minimum(), node.maximum()))
        return np.result_type(*ends)
    if isinstance(node, libe57.FloatNode) and node.precision() == libe57.E57_SINGLE:
        return np.dtype(np.float32)
    is_number = isinstance(node, libe57.FloatNode | libe57.ScaledIntegerNode)
    return np.dtype(np.float64) if is_number else None


def _placed(path: Path, scan: Any, stored: Columns) -> Columns:
    """With our names, and moved by the scan's pose."""
    if stored.keys() >= set(_CARTESIAN):
        xyz, state = np.stack([stored[name] for name in _CARTESIAN], dtype=np.float64), _STATES[0]
    elif stored.keys() >= set(_SPHERICAL):
        reach, azimuth, elevation = (stored[name].astype(np.float64) for name in _SPHERICAL)
        level, state = reach * np.cos(elevation), _STATES[1]
        xyz = np.stack(
            [level * np.cos(azimuth), level * np.sin(azimuth), reach * np.sin(elevation)]
        )
    else:
        raise ValueError(f"{path}: a scan has neither Cartesian nor spherical coordinates")
    if state in stored:
        xyz[:, stored[state] != 0] = np.nan
    for flag, names in _FLAGGED.items():
        if (invalid := stored.pop(flag, np.zeros(0)) != 0).any():
            stored |= {n: np.where(invalid, np.nan, stored[n]) for n in names if n in stored}

    rest = [name for name in stored if name not in (*_CARTESIAN, *_SPHERICAL, *_STATES)]
    ours = field_names([*AXES, *map(_our_name, rest)])[3:]
    columns = {name: stored[old] for name, old in zip(ours, rest, strict=True)}
    rotation, translation = _pose(path, scan)
    if columns.keys() >= set(NORMAL):
        normals = rotation @ [columns[name] for name in NORMAL]
        columns |= zip(NORMAL, normals.astype(np.float32), strict=True)
    return dict(zip(AXES, rotation @ xyz + translation[:, None], strict=True)) | columns


def _our_name(name: str) -> str:
    """`nor:normalX` gives normal_x, and `colorRed` red."""
    plain = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.rpartition(":")[2]).lower()
    return plain.removeprefix("color_") if plain.removeprefix("color_") in COLOURS else plain


def _pose(path: Path, scan: Any) -> tuple[np.ndarray, np.ndarray]:
    """The (3, 3) rotation and the (3,) translation from a scan's frame to the file's."""

    def values(part: str, names: str, usual: list[float]) -> np.ndarray:
        if not (scan.isDefined("pose") and scan["pose"].isDefined(part)):
            return np.array(usual, np.float64)
        return np.array([_value(scan["pose"][part][name]) for name in names], np.float64)

    quaternion = values("rotation", "xyzw", [0, 0, 0, 1])
    translation = values("translation", "xyz", [0, 0, 0])
    if not (abs(np.linalg.norm(quaternion) - 1) < 0.01 and np.isfinite(translation).all()):
        raise ValueError(f"{path}: damaged: a scan's pose is not a rotation and a translation")
    return pose_of(np.r_[translation, quaternion])[:3, :3], translation


def _value(node: Any) -> float:
    return node.scaledValue() if hasattr(node, "scaledValue") else node.value()


def _joined(parts: list[Columns]) -> Columns:
    """A field that only some scans have is NaN in the others."""
    if len(parts) < 2:
        return parts[0] if parts else dict.fromkeys(AXES, np.zeros(0))
    sizes = [len(part["x"]) for part in parts]
    columns = {}
    for name in dict.fromkeys([name for part in parts for name in part]):
        pieces = [
            part.pop(name) if name in part else np.full(size, np.nan, np.float32)
            for part, size in zip(parts, sizes, strict=True)
        ]
        columns[name] = np.concatenate(pieces)
    return columns | {"scan": np.repeat(np.arange(len(parts), dtype=np.int32), sizes)}
