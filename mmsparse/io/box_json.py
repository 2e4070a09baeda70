"""Boxes in JSON: labelCloud's, SUSTechPOINTS' and our own."""

import functools
import hashlib
import json
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmsparse.io.json_items import from_centre, get, lowered, number, numbers, pick, turns
from mmsparse.io.limits import check_file
from mmsparse.io.text import MAX_TEXT_BYTES, first_lines
from mmsparse.utils.checks import check_point_range
from mmsparse.utils.files import StrPath

FORMAT, VERSION = "mmsparse-boxes", 1
LABELCLOUD_CLASSES = "_classes.json"
MAX_TILT = 15  # degrees; a box on a steep road is still close to its upright self
_CENTROID_UNITS = {"centroid_abs": "degrees", "centroid_rel": "radians"}


class UnknownAngleUnit(ValueError):
    """Nothing says whether a file's angles are degrees or radians."""


class BoxRow(NamedTuple):
    where: str  # the file, and the place in it
    name: str
    box: Sequence[float]
    score: float | None
    velocity: Sequence[float] | None = None
    id: int | None = None


def track_id(value: object) -> int | None:
    """A file's id as a number, or None if it is empty or negative.

    Tools let people type any text. That becomes a large number, the same in every file.
    """
    text = "" if value is None else str(value).strip()
    if text in ("undefined", "null"):  # as SUSTechPOINTS saves a box that has no id
        return None
    if digits := re.fullmatch(r"([+-]?[0-9]{1,15})(\.0*)?", text):
        return int(digits[1]) if int(digits[1]) >= 0 else None
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    return 10**14 + int.from_bytes(digest[:6], "big") if text else None


def check_upright(where: str, roll: float, pitch: float) -> None:
    """Boxes turn only about z, so one that leans far cannot be given. Angles are in radians."""
    cosine = math.cos(roll) * math.cos(pitch) if math.isfinite(roll + pitch) else -1
    if (tilt := math.degrees(math.acos(cosine))) > MAX_TILT:
        raise ValueError(
            f"{where}: leans by {tilt:.0f} degrees, and the limit is {MAX_TILT}; boxes turn only "
            "about z, so draw it upright, or level the cloud first"
        )


def load_json(path: Path, limit: int = MAX_TEXT_BYTES) -> Any:
    """None for a file of white space."""
    check_file(path, limit)
    data = path.read_bytes()
    try:
        return json.loads(data) if data.strip() else None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {error.lineno}: truncated, or not JSON: {error.msg}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: damaged, or not JSON: {error}") from None


def read(path: Path, document: Any, yaw_unit: str | None) -> list[BoxRow]:
    top = lowered(document) if isinstance(document, dict) else {}
    parse: Callable[[Any], tuple[Any, list[float]]]  # a class; a box, its roll and its pitch
    if top.get("format") == FORMAT:
        if top.get("version") != VERSION:
            raise ValueError(
                f"{path}: has version {top.get('version')!r} of {FORMAT}, and this mmsparse reads "
                f"version {VERSION}"
            )
        objects, parse = top.get("boxes"), _ours
    elif "objects" in top:
        objects, parse = top["objects"], _labelcloud
    else:
        objects, parse = top.get("objs", [] if document is None else document), _sustech
    if not isinstance(objects, list) or (objects and not any(map(_has_geometry, objects))):
        raise ValueError(
            f"{path}: not boxes in a format that mmsparse reads; convert them to the JSON of "
            "labelCloud, SUSTechPOINTS or Supervisely, or to lines of x y z dx dy dz yaw class"
        )
    in_degrees = parse is _labelcloud and _angle_unit(path, objects, yaw_unit) == "degrees"

    rows: list[BoxRow] = []
    for index, item in enumerate(objects, 1):
        where = f"{path}, object {index}"
        try:
            name, box = parse(item)
            if isinstance(name, bool) or not isinstance(name, str | int):
                raise ValueError(f"its class is {name!r:.40}, not a name")
            score = lowered(item).get("score")
            if in_degrees and "vertices" not in lowered(item):
                box[6:] = map(math.radians, box[6:])
            score = None if score is None else number(score)
            velocity = _velocity(lowered(item).get("velocity"))
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{where}: {error}") from None
        check_upright(where, *box[7:])
        track = track_id(lowered(item).get("obj_id" if parse is _sustech else "id"))
        rows.append(BoxRow(where, str(name), box[:7], score, velocity, track))
    return rows


def dependencies(path: Path) -> list[Path]:
    """The files that settle the unit of labelCloud's angles."""
    if '"centroid"' not in "".join(first_lines(path)).lower():
        return []
    settings, stated = labelcloud_settings(path)
    others = [] if stated in _CENTROID_UNITS else _telling_neighbours(path)
    return [file for file in (settings, *others) if file and file != path.absolute()]


def dumps(rows: Sequence[BoxRow], stamp: int | None, point_range: Sequence[float] | None) -> str:
    """Our own format, a box a line."""
    rows = [  # JSON has no NaN
        row._replace(velocity=None) if any(map(math.isnan, row.velocity or ())) else row
        for row in rows
    ]
    rows = [row._replace(id=track_id(row.id)) for row in rows]
    items = (
        {key: value for key, value in row._asdict().items() if key != "where" and value is not None}
        for row in rows
    )
    body = ",".join(f"\n  {json.dumps(item)}" for item in items)
    top = f'"format": "{FORMAT}", "version": {VERSION}'
    if stamp is not None:
        top += f', "stamp": {int(stamp)}'
    if point_range is not None:
        top += f', "point_range": {json.dumps(check_point_range(point_range))}'
    return f'{{{top}, "boxes": [{body}\n]}}\n'


def read_class_names(label_file: StrPath) -> dict[int, str]:
    """Reads the names of class ids from labelCloud's `_classes.json`.

    Args:
        label_file: A label file. The list is looked for beside it and a folder above.

    Returns:
        The name of each id. It is empty if there is no such list.
    """
    return listed_classes(_settings_file(Path(label_file)))


def listed_classes(path: Path | None) -> dict[int, str]:
    """The names of class ids in a file like labelCloud's `_classes.json`."""
    try:
        classes = _settings(path).get("classes", [])
        return {int(number(get(item, "id"))): str(get(item, "name")) for item in classes}
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{path}: not labelCloud's list of classes: {error}") from None


def labelcloud_settings(label_file: Path) -> tuple[Path | None, str]:
    """The `_classes.json` of a label file, if any, and the format that it states."""
    path = _settings_file(label_file)
    return path, str(_settings(path).get("format"))


def labelcloud_mode(path: Path) -> str:
    """What a `_classes.json` says is being labelled."""
    return str(_settings(path).get("type"))


def _settings_file(label_file: Path) -> Path | None:
    """It stands among the box files, and above the folder of point labels."""
    places = (folder / LABELCLOUD_CLASSES for folder in label_file.absolute().parents[:2])
    return next((path for path in places if path.is_file()), None)


def _settings(path: Path | None) -> dict[str, Any]:
    settings = load_json(path) if path else None
    return lowered(settings) if isinstance(settings, dict) else {}


def _has_geometry(item: Any) -> bool:
    """Other tools have lists of `objects` too."""
    keys = {"box", "psr", "centroid", "dimensions", "vertices"}
    return isinstance(item, dict) and not keys.isdisjoint(lowered(item))


def _velocity(value: Any) -> list[float] | None:
    """From a list or from x and y. One along z is not needed."""
    if isinstance(value, dict):
        value = [get(value, axis) for axis in "xy"]
    if isinstance(value, list) and len(value) in (2, 3):
        return [math.nan if part is None else number(part) for part in value[:2]]
    return None if value is None else numbers(value, 2)


def _ours(item: Any) -> tuple[Any, list[float]]:
    return get(item, "name"), [*numbers(get(item, "box"), 7), 0, 0]


def _sustech(item: Any) -> tuple[Any, list[float]]:
    psr = get(item, "psr")
    box = from_centre(pick(psr, "position"), pick(psr, "scale"), turns(psr, "rotation"))
    return get(item, "obj_type"), box


def _labelcloud(item: Any) -> tuple[Any, list[float]]:
    name = get(item, "name")
    if "vertices" not in lowered(item):
        size = pick(item, "dimensions", ("length", "width", "height"))
        return name, from_centre(pick(item, "centroid"), size, turns(item, "rotations"))
    vertices = get(item, "vertices")
    if not isinstance(vertices, list) or len(vertices) != 8:
        raise ValueError("it must have eight vertices")
    corners = np.array([numbers(vertex, 3) for vertex in vertices])
    with np.errstate(all="ignore"):
        edges = corners[[3, 1, 4]] - corners[0]  # along the length, the width and the height
        size = np.linalg.norm(edges, axis=1)
        steps = np.array([[0, 0, 0], [0, 1, 0], [1, 1, 0], [1, 0, 0]])
        expected = corners[0] + np.vstack([steps, np.add(steps, [0, 0, 1])]) @ edges
        skew = np.abs(np.triu(edges @ edges.T / np.outer(size, size), 1)).max()
        if not (np.abs(expected - corners).max() <= 0.05 * size.max() and skew < 0.1):
            raise ValueError("its vertices are not those of a box, in labelCloud's order")
    yaw = math.atan2(edges[0, 1], edges[0, 0])
    tilt = math.atan2(math.hypot(*edges[2, :2]), abs(edges[2, 2]))
    return name, from_centre(corners.mean(0), size, [yaw, tilt, 0])


def _angles(objects: Any) -> list[float]:
    """Those of labelCloud's objects. Whatever is wrong with one is reported when it is read."""
    angles = []
    for item in objects if isinstance(objects, list) else ():
        try:
            angles += turns(item, "rotations")
        except (ValueError, OverflowError):
            continue
    return angles


def _unit_shown_by(angles: list[float]) -> str | None:
    """centroid_abs has degrees from 0 to 360, and centroid_rel radians from -pi to pi."""
    if any(abs(angle) > math.pi + 0.01 for angle in angles):
        return "degrees"
    return "radians" if any(angle < 0 for angle in angles) else None


def _unit_of_file(path: Path) -> str | None:
    try:
        return _unit_shown_by(_angles(get(load_json(path), "objects")))
    except (ValueError, OSError):
        return None


def _telling_neighbours(path: Path) -> list[Path]:
    """For each unit, the first file of the folder whose angles show it."""
    folder = path.absolute().parent
    return _telling_files(folder, folder.stat().st_mtime_ns)


@functools.lru_cache(64)  # or a folder would be read once for each of its files
def _telling_files(folder: Path, changed: int) -> list[Path]:
    files = sorted(folder.glob("*.[jJ][sS][oO][nN]"), reverse=True)
    return [path for unit, path in {_unit_of_file(file): file for file in files}.items() if unit]


def _angle_unit(path: Path, objects: list[Any], yaw_unit: str | None) -> str:
    """The two centroid formats differ only in this, and their files do not say which they are."""
    angles = _angles(objects)
    if not any(angles) or any(abs(angle) > 2 * math.pi + 0.01 for angle in angles):
        return "degrees"
    if unit := _CENTROID_UNITS.get(labelcloud_settings(path)[1]) or _unit_shown_by(angles):
        return unit
    shown = set(map(_unit_of_file, _telling_neighbours(path)))
    if unit := (shown.pop() if len(shown) == 1 else None) or yaw_unit:
        return unit
    raise UnknownAngleUnit(
        f"{path}: its angles may be degrees or radians; put labelCloud's {LABELCLOUD_CLASSES} "
        'beside it, with {"format": "centroid_abs"} for degrees or "centroid_rel" for radians, '
        "or state yaw_unit (init's --yaw-unit)"
    )
