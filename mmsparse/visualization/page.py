"""Scenes as the frames of one HTML file, with the folder viewer/ and the data inside it."""

import json
from collections.abc import Iterable
from importlib import resources
from string import Template
from typing import Any

import numpy as np

from mmsparse.io.fields import AXES
from mmsparse.utils.files import StrPath, atomic_write
from mmsparse.visualization.columns import pack
from mmsparse.visualization.labellings import Legends
from mmsparse.visualization.own_pictures import MARK
from mmsparse.visualization.scene import BoxGroup, Scene

MAX_DRAWN_POINTS = 2_000_000  # of a frame
MAX_BYTES = 100_000_000
# What a frame is taken to need: enough for some 12,000 points, unless the first has fewer.
_LEAST_FRAME_BYTES, _FAIR_FRAME_BYTES = 10_000, 250_000
_SCRIPTS = (
    *("data", "colours", "camera", "canvases", "boxes", "section"),
    *("readout", "drawing", "panel", "player", "controls"),
)


def save_frames(
    path: StrPath,
    scenes: Iterable[Scene],
    count: int,
    title: str,
    note: str = "",
    max_bytes: int = MAX_BYTES,
) -> tuple[int, int]:
    """Writes `count` scenes as they come, each with as many points as fit its share of the bytes.

    Returns how many points are drawn, and how many the clouds have.
    """
    legends, script = Legends(), _script()
    drawn = total = 0

    def ending() -> bytes:
        described = [
            {"name": name, "classes": [kind._asdict() for kind in classes]}
            for name, classes in legends.classes().items()
        ]
        return _element('id="page"', {"title": title, "note": note, "legends": described}) + script

    with atomic_write(path) as file:
        file.write(_beginning())
        for done, scene in enumerate(scenes):
            legends.add(scene.labellings)
            frame = _Frame(scene)
            room = (max_bytes - file.tell() - len(ending())) // max(count - done, 1)
            if (points := frame.points_within(room)) < min(len(scene.xyz), 1):
                raise ValueError(
                    f"{path}: {max_bytes / 1e6:g} MB leave no room for the points of "
                    f"{scene.title or 'the cloud'}; raise --max-size, or draw fewer frames or boxes"
                )
            file.write(frame.element(points))
            drawn, total = drawn + points, total + scene.total
        file.write(ending())
    return drawn, total


def frames_that_fit(first: Scene, max_bytes: int) -> int:
    """How many frames like `first` a page can hold, with enough points in each to make them out."""
    whole = len(_Frame(first).element(len(first.xyz)))
    room = max_bytes - len(_beginning()) - len(_script())
    return max(room // min(max(whole, _LEAST_FRAME_BYTES), _FAIR_FRAME_BYTES), 1)


class _Frame:
    """A scene's points are in random order, so any first few of them are a sample."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._xyz = [pack(axis, scene.xyz[:, index]) for index, axis in enumerate(AXES)]
        self._fields = [pack(name, values) for name, values in scene.fields.items()]
        self._labels = [pack(one.name, one.labels) for one in scene.labellings]

    def points_within(self, room: int) -> int:
        """How many points an element of `room` bytes holds. Below 0 if it cannot hold the rest."""
        columns = [*self._xyz, *self._fields, *self._labels]
        spare = room - len(self.element(0)) - 4 * len(columns) - 8  # base64's padding, the count
        size = max(sum(column.size for column in columns), 1)
        return min(3 * spare // (4 * size), len(self._scene.xyz))

    def element(self, count: int) -> bytes:
        scene = self._scene
        labellings = [
            {
                "name": one.name,
                "classes": [{"name": kind.name, "points": kind.points} for kind in one.classes],
                "labels": labels.describe(count),
            }
            for one, labels in zip(scene.labellings, self._labels, strict=True)
        ]
        frame = {
            "title": scene.title,
            "index": scene.index,
            "stamp": None if scene.stamp is None else str(scene.stamp),
            "range": scene.point_range,
            "count": count,
            "total": scene.total,
            "xyz": [column.describe(count) for column in self._xyz],
            "fields": [column.describe(count) for column in self._fields],
            "labellings": labellings,
            "groups": list(map(_describe_group, scene.groups)),
        }
        return _element('class="frame"', frame)


def _describe_group(group: BoxGroup) -> dict[str, Any]:
    velocities = None
    if group.velocities is not None:
        known = np.isfinite(group.velocities).all(1)
        rows = zip(group.velocities.round(3).tolist(), known, strict=True)
        velocities = [row if is_known else None for row, is_known in rows]
    return {
        "name": group.name,
        "colour": group.colour,
        "boxes": group.boxes.round(4).tolist(),
        "scores": None if group.scores is None else group.scores.round(3).tolist(),
        "ids": None if group.ids is None else group.ids.tolist(),
        "velocities": velocities,
    }


def _element(attribute: str, data: dict[str, Any]) -> bytes:
    # Without "<", no name can end the element.
    text = json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script {attribute} type="application/json">{text}</script>\n'.encode()


def _viewer_file(name: str) -> str:
    return (resources.files(__package__) / "viewer" / name).read_text("utf-8")


def _beginning() -> bytes:
    template = Template(_viewer_file("page.html"))
    return template.substitute(style=_viewer_file("page.css"), mark=MARK).encode()


def _script() -> bytes:
    code = "\n".join(_viewer_file(f"{name}.js") for name in _SCRIPTS)
    return f"<script>{code}</script>\n</body>\n</html>\n".encode()
