"""Clouds, poses and boxes as ROS 2 messages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmsparse.io.boxes import Boxes
from mmsparse.io.cloud import PointCloud
from mmsparse.io.cloud_message import DATATYPES
from mmsparse.io.pcd import stored_points
from mmsparse.io.poses import SECOND, values_of
from mmsparse.io.ros.bag import message_types

_ARROW, _CUBE, _TEXT = 0, 1, 9
_ADD, _DELETE_ALL = 0, 3
_OPACITY = 0.4
_SLOWEST_SHOWN = 0.1  # of a box's length in a second
_CODES = {kind: code for code, kind in DATATYPES.items() if code <= 8}  # that every release knows


def _make(name: str, *values: Any, **fields: Any) -> Any:
    return message_types().types[name.replace("/", "/msg/")](*values, **fields)


def _geometry(kind: str, values: Any) -> Any:
    return _make(f"geometry_msgs/{kind}", *map(float, values))


def header(stamp: int, frame: str) -> Any:
    return _make("std_msgs/Header", _make("builtin_interfaces/Time", *divmod(stamp, SECOND)), frame)


def cloud(points: PointCloud) -> Any:
    """A PointCloud2 without a header."""
    stored = stored_points(points)
    kinds = {name: stored.dtype[name].str[1:] for name in stored.dtype.names or ()}
    kinds = {name: kind if kind in _CODES else "f8" for name, kind in kinds.items()}
    stored = stored.astype([(name, f"<{kind}") for name, kind in kinds.items()])
    offsets: Any = stored.dtype.fields
    fields = [
        _make("sensor_msgs/PointField", name, offsets[name][1], _CODES[kind], 1)
        for name, kind in kinds.items()
    ]
    layout = (1, len(stored), fields, False, stored.itemsize, stored.nbytes)
    return _make("sensor_msgs/PointCloud2", None, *layout, stored.view(np.uint8), True)


def transform(stamp: int, parent: str, child: str, pose: np.ndarray) -> Any:
    place, turn = np.split(values_of(pose), [3])
    move = _make(
        "geometry_msgs/Transform", _geometry("Vector3", place), _geometry("Quaternion", turn)
    )
    stamped = _make("geometry_msgs/TransformStamped", header(stamp, parent), child, move)
    return _make("tf2_msgs/TFMessage", [stamped])


def markers(head: Any, boxes: Boxes, colours: Sequence[str]) -> Any:
    """Clears the last frame's markers. Each box gets a cube, a caption and, if it moves, an arrow.

    A cube's namespace is its class. A marker's id is its track's, or else its box's row.
    """
    cleared = _marker(head, "", 0, _CUBE, np.zeros(3), np.ones(3), "#000000")
    made = [replace(cleared, action=_DELETE_ALL)]
    for row, (box, name, colour) in enumerate(zip(boxes.boxes, boxes.names, colours, strict=True)):
        key = row if boxes.ids is None else int(boxes.ids[row])
        size, up = box[3:6], np.array([0, 0, box[5]])
        middle, letters = box[:3] + up / 2, np.full(3, size[2] / 3)
        made.append(_marker(head, name, key, _CUBE, middle, size, colour, box[6], _OPACITY))
        caption = _marker(head, "captions", key, _TEXT, middle + 0.75 * up, letters, colour)
        track = "" if boxes.ids is None else f" {key}"
        score = "" if boxes.scores is None else f" {boxes.scores[row]:.0%}"
        made.append(replace(caption, text=f"{name}{track}{score}"))
        along_x, along_y = (0, 0) if boxes.velocities is None else boxes.velocities[row]
        if (speed := np.hypot(along_x, along_y)) > _SLOWEST_SHOWN * size[0]:
            shape, heading = (speed, size[2] / 10, size[2] / 10), np.arctan2(along_y, along_x)
            made.append(_marker(head, "velocities", key, _ARROW, middle, shape, colour, heading))
    return _make("visualization_msgs/MarkerArray", made)


def _marker(
    head: Any,
    namespace: str,
    key: int,
    kind: int,
    place: Any,
    size: Any,
    colour: str,
    yaw: float = 0,
    opacity: float = 1,
) -> Any:
    turn, nothing = (0, 0, np.sin(yaw / 2), np.cos(yaw / 2)), np.zeros(0, np.uint8)
    shades = (part / 255 for part in bytes.fromhex(colour[1:]))
    return _make(
        "visualization_msgs/Marker",
        header=head,
        ns=namespace,
        id=key,
        type=kind,
        action=_ADD,
        pose=_make("geometry_msgs/Pose", _geometry("Point", place), _geometry("Quaternion", turn)),
        scale=_geometry("Vector3", size),
        color=_make("std_msgs/ColorRGBA", *shades, opacity),
        lifetime=_make("builtin_interfaces/Duration", 0, 0),
        frame_locked=False,
        points=[],
        colors=[],
        texture_resource="",
        texture=_make("sensor_msgs/CompressedImage", header(0, ""), "", nothing),
        uv_coordinates=[],
        text="",
        mesh_resource="",
        mesh_file=_make("visualization_msgs/MeshFile", "", nothing),
        mesh_use_embedded_materials=False,
    )
