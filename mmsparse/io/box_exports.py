"""Boxes in what Supervisely and CVAT export. Some of their files label many clouds."""

import functools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from mmsparse.io import tracklets
from mmsparse.io.box_json import BoxRow, check_upright, load_json, track_id
from mmsparse.io.json_items import from_centre, get, numbers, pick, turns
from mmsparse.io.limits import MAX_EXPORT_BYTES
from mmsparse.io.prelabels import PRELABEL_TAG

EPISODE, FRAME_MAP = "annotation.json", "frame_pointcloud_map.json"
META, KEY_IDS, CVAT_LABELS = "meta.json", "key_id_map.json", "cvat_labels.json"
CUBOID = "cuboid_3d"
_DATUMARO_CLOUDS = "point_clouds"


class Exported(NamedTuple):
    """The labels of one cloud."""

    rows: list[BoxRow]
    marks: frozenset[object] = frozenset()  # the values of the pre-label tags


def cloud_folder(path: Path) -> Path | None:
    """Where the clouds are, if `path` is one file of labels for many."""
    folder = path.absolute().parent
    if path.name == EPISODE and (folder / FRAME_MAP).is_file():
        return folder / "pointcloud"
    if path.name == tracklets.FILE_NAME and not any((folder / tracklets.CLOUDS).glob("*.bin")):
        return folder / tracklets.CLOUDS  # KITTI's own, of .bin scans, mean other things
    if path.suffix == ".json" and folder.name == "annotations":
        clouds = folder.parent / _DATUMARO_CLOUDS / path.stem
        return clouds if clouds.is_dir() else None
    return None


def shared_files_of(cloud: Path) -> list[Path]:
    """The files whose `cloud_folder` is that of `cloud`."""
    folder = Path(os.path.abspath(cloud)).parent
    above, top = folder.parent, folder.parent.parent
    places = above / EPISODE, top / tracklets.FILE_NAME, top / f"annotations/{folder.name}.json"
    return [path for path in places if path.is_file() and cloud_folder(path) == folder]


def is_annotation(document: Any) -> bool:
    """Whether a JSON document is in Supervisely's format for one cloud."""
    return isinstance(document, dict) and {"objects", "figures"} <= document.keys()


def read_annotation(path: Path, document: Any) -> Exported:
    with _blaming(path):
        return _Annotation(path, document).labels(str(path), document["figures"])


def read_shared(path: Path) -> Mapping[Path, Exported]:
    """The labels in a file that has a `cloud_folder`, by the absolute path of each cloud."""
    path = Path(os.path.abspath(path))
    found = _read_shared(path, _state(path, *dependencies(path)))
    if isinstance(found, str):
        raise ValueError(found)
    return found


def read_for(path: Path, cloud: Path) -> Exported:
    """Those of `read_shared` for one cloud. Files leave out the clouds that have no boxes."""
    return read_shared(path).get(Path(os.path.abspath(cloud)), Exported([]))


def dependencies(path: Path) -> list[Path]:
    """The files that say which cloud a frame is."""
    name = {EPISODE: FRAME_MAP, tracklets.FILE_NAME: tracklets.FRAME_LIST}.get(path.name)
    return [file] if name and (file := path.absolute().with_name(name)).is_file() else []


def _state(*paths: Path) -> tuple[tuple[int, int], ...]:
    return tuple((status.st_mtime_ns, status.st_size) for status in map(os.stat, paths))


@functools.lru_cache(32)  # or it would be read once for each of its clouds, also if damaged
def _read_shared(path: Path, state: object) -> dict[Path, Exported] | str:
    readers: dict[str, Callable[[Path], Mapping[str, Exported]]] = {
        EPISODE: _episode,
        tracklets.FILE_NAME: lambda xml: {k: Exported(v) for k, v in tracklets.read(xml).items()},
    }
    folder = cloud_folder(path) or path.parent
    try:
        with _blaming(path):
            frames = readers.get(path.name, _datumaro)(path)
            return {Path(os.path.abspath(folder / name)): one for name, one in frames.items()}
    except ValueError as error:
        return str(error)


@contextmanager
def _blaming(where: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        if isinstance(error, _Named) or str(error).startswith(str(where)):
            raise
        why = f"{error} is missing" if isinstance(error, KeyError) else error
        raise _Named(f"{where}: {why}") from None


class _Named(ValueError):
    """An error that says where it is."""


class _Annotation:
    """Supervisely's objects, which have the classes. A figure is one's box in one cloud."""

    def __init__(self, path: Path, document: Any) -> None:
        self._objects = {get(item, "key"): item for item in document["objects"]}
        self._marks = frozenset(_tag_values(document, PRELABEL_TAG))
        # CVAT borrows the format, but its boxes face along x. Its keys alone have hyphens.
        self._faces_y = "-" not in str(document.get("key"))
        maps = (folder / KEY_IDS for folder in path.absolute().parents[:3])
        key_ids = next(filter(Path.is_file, maps), None)
        self._ids = _object_ids(key_ids, _state(key_ids)) if key_ids else None

    def labels(self, where: str, figures: Any) -> Exported:
        rows, marks = [], set()
        for number, figure in enumerate(figures, 1):
            with _blaming(place := f"{where}, figure {number}"):
                if (kind := get(figure, "geometrytype")) != CUBOID:
                    warnings.warn(f"figures of the type {kind!r:.40} are not read", stacklevel=1)
                    continue
                if (owner := self._objects.get(key := get(figure, "objectkey"))) is None:
                    raise ValueError("its object is not among the objects")
                if "true" in _tag_values(owner, "outside"):  # where a track of CVAT's has ended
                    continue
                shape = get(figure, "geometry")
                size, angles = pick(shape, "dimensions"), turns(shape, "rotation")
                if self._faces_y:
                    size[:2], angles[0] = size[1::-1], angles[0] + math.pi / 2
                box = from_centre(pick(shape, "position"), size, angles)
                track = key if self._ids is None else self._ids.get(key)
                rows.append(_row(place, get(owner, "classtitle"), box, track))
                marks.update(_tag_values(owner, PRELABEL_TAG))
        return Exported(rows, self._marks | marks if marks else self._marks)


def _tag_values(item: Any, name: str) -> list[str]:
    return [str(tag.get("value")) for tag in item.get("tags") or () if tag.get("name") == name]


@functools.lru_cache(4)
def _object_ids(path: Path, state: object) -> dict[str, Any]:
    with _blaming(path):
        return dict(get(load_json(path, MAX_EXPORT_BYTES), "objects"))


def _row(where: str, name: Any, box: list[float], track: object) -> BoxRow:
    if not isinstance(name, str):
        raise ValueError(f"its class is {name!r:.40}, not a name")
    check_upright(where, *box[7:])
    return BoxRow(where, name, box[:7], None, None, track_id(track))


def _episode(path: Path) -> dict[str, Exported]:
    document = load_json(path, MAX_EXPORT_BYTES)
    if isinstance(document, list) and len(document) == 1:  # as Supervisely's server gives it
        document = document[0]
    annotation, frames = _Annotation(path, document), {}
    cloud_of = load_json(path.with_name(FRAME_MAP), MAX_EXPORT_BYTES)
    for frame in document["frames"]:
        index = str(get(frame, "index"))
        if index not in cloud_of:
            raise ValueError(f"its frame {index:.20} is not in {FRAME_MAP}")
        frames[cloud_of[index]] = annotation.labels(f"{path}, frame {index}", frame["figures"])
    return frames


def _datumaro(path: Path) -> dict[str, Exported]:
    document, frames = load_json(path, MAX_EXPORT_BYTES), {}
    names = dict(enumerate(label["name"] for label in document["categories"]["label"]["labels"]))
    for item in document["items"]:
        rows, marks = [], set()
        for number, shape in enumerate(item.get("annotations", ()), 1):
            with _blaming(place := f"{path}, item {item['id']}, annotation {number}"):
                attributes = shape.get("attributes") or {}
                if shape["type"] != CUBOID or attributes.get("outside"):
                    continue
                roll, pitch, yaw = numbers(shape["rotation"], 3)
                centre, size = numbers(shape["position"], 3), numbers(shape["scale"], 3)
                box = from_centre(centre, size, [yaw, roll, pitch])
                rows.append(_row(place, names[shape["label_id"]], box, attributes.get("track_id")))
                marks.add(attributes.get(PRELABEL_TAG))
        frames[f"{item['id']}.pcd"] = Exported(rows, frozenset(marks - {None}))
    return frames
