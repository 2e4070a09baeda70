"""A config for boxes."""

import math
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mmsparse.autoconfig.architectures import WITH_VELOCITIES, Choice, detector_parts, query_count
from mmsparse.autoconfig.box_checks import RARE_BOXES, check_boxes, count_classes
from mmsparse.autoconfig.start import Start
from mmsparse.autoconfig.survey import Survey, spread, survey
from mmsparse.autoconfig.text import (
    Data,
    Proposal,
    are_plain,
    classes_line,
    literal,
    model_text,
    recipe,
    round_size,
)
from mmsparse.config import tree
from mmsparse.datasets.encoding import Encoding
from mmsparse.datasets.folder.box_fit import Objects, inspect_boxes
from mmsparse.datasets.folder.label_values import LabelValues
from mmsparse.datasets.folder.layout import Frame, Layout
from mmsparse.datasets.folder.reading import Reader
from mmsparse.io import Boxes, PointCloud
from mmsparse.models import AnchorHead, CenterHead, GridRoIHead, PillarEncoder, TransFusionHead
from mmsparse.utils.classes import relabelling
from mmsparse.utils.tables import Table, format_table

MAX_CLASSES = 64
VOXELS_PER_OBJECT = 8  # across the narrowest class
MAX_SIDE, MAX_LEVELS = 640, 28  # voxels along a side of a square range, and up it
BLOCK_VOXELS = 256
CELL = 4  # voxels along a cell of a small detector's map. Others split such a cell otherwise
MEASURED_CLOUDS = 200
TRAINED_SAMPLES = 4000  # in all epochs together


class Placed(NamedTuple):
    """Where things lie in the model's frame."""

    boxes: np.ndarray  # (G, 7)
    labels: np.ndarray  # (G,)
    bounds: np.ndarray  # (2, 3) of most of a typical cloud's points
    most_boxes: int  # in one sample
    most_points: int


def propose(
    layout: Layout,
    reader: Reader,
    z_is_stated: bool,
    start: Start | None,
    choice: Choice,
    data_type: type[Data] = Data,
) -> Proposal:
    """The config for a folder of boxes, with the model of `start` or else of `choice`."""

    def inspect(frame: Frame, cloud: PointCloud) -> Objects:
        return inspect_boxes(cloud.xyz, reader.boxes(frame))

    found = survey(layout, reader, inspect)
    objects = Objects(*map(np.concatenate, zip(*(c.found for c in found.clouds), strict=True)))
    if not len(objects.boxes):
        raise ValueError(f"the label files in {layout.root} hold no box")
    check_boxes(found, objects, z_is_stated)
    name_of = _listed_names(layout, objects.names)
    counts = count_classes(np.array([name_of.get(name, name) for name in objects.names.tolist()]))
    if len(counts) > MAX_CLASSES:
        raise ValueError(f"the boxes have {len(counts)} class names; the limit is {MAX_CLASSES}")
    classes = list(counts)
    label_values = _label_values(name_of, classes)
    values = LabelValues(classes, reader.task, label_values)
    labels = values.labels(objects.names)
    sizes = np.array([np.median(objects.boxes[labels == c, 3:6], 0) for c in range(len(classes))])

    common = np.array(list(counts.values())) >= min(RARE_BOXES, max(counts.values()))
    finest = min(start.voxel_size[:2]) if start else sizes[common, :2].min() / VOXELS_PER_OBJECT
    longest = np.hypot(*sizes[:, :2].T).max()
    encoding = Encoding() if data_type.keeps_frame else _framing(found, finest, longest)
    placed = _place(found, encoding, values)
    placed = placed._replace(most_points=placed.most_points * (1 + reader.encoding.sweeps))
    voxel_size, point_range = _grid(placed, finest, sizes, encoding.block_size, start, choice)
    cell = _cell(start, choice) * voxel_size[0]
    anchors = {name: _anchor(sizes[c], placed, c, cell) for c, name in enumerate(classes)}

    settings: dict[str, Any] = {"recentre": True} if encoding.recentre else {}
    settings = {"block_size": encoding.block_size} if encoding.block_size else settings
    settings |= {"skip_pits": True} if encoding.skip_pits else {}
    settings |= {"label_values": label_values} if label_values else {}
    data = data_type(found, classes, **settings, box_z=reader.box_z, yaw_unit=reader.yaw_unit)

    table: Table = [["class", "boxes", "median points", "length", "width", "height"]]
    for c, name in enumerate(classes):
        inside = np.median(objects.inside[labels == c])
        table.append([name, f"{counts[name]:,}", f"{inside:,.0f}", *sizes[c].tolist()])
    empty = sum(not len(cloud.found.boxes) for cloud in found.clouds)
    report = (
        f"Detection: {len(found.clouds)} clouds, {empty} of them without objects\n\n"
        f"{format_table(table)}\n\n"
        f"Range {literal(point_range)}, voxels of {literal(voxel_size)}; {data.split}"
    )
    shown = max(found.filled(), key=lambda cloud: len(cloud.found.boxes))
    boxes = Boxes(shown.found.boxes, [classes[c] for c in values.labels(shown.found.names)])
    preview = {"cloud": reader.cloud(shown.frame), "boxes": boxes, "title": shown.frame.name}
    moving, space = (
        bool(objects.moving.any()),
        {"point_range": point_range, "voxel_size": voxel_size},
    )
    if start:
        fields = data.settings["fields"]
        width = 3 + len(fields) + reader.encoding.zeros
        section = start.fitted(
            classes=classes, **space, in_channels=width, max_voxels=_max_voxels(placed)
        )
        section["bbox_head"] |= _head_settings(start, anchors, placed, moving)
        if isinstance(start.model.roi_head, GridRoIHead):
            limits = _box_limits(placed)
            section["roi_head"] |= {**limits, "proposals": limits["max_boxes"]}
        model = start.text(section, data.in_channels)
        report = f"{report}\n\n{start.report(section, fields)}"
    else:
        choice = replace(choice, name=choice.name or ("centerpoint" if moving else "second"))
        if moving and choice.name not in WITH_VELOCITIES:
            warnings.warn(
                f"the boxes have velocities, which {choice.name} does not learn. These do: "
                + ", ".join(WITH_VELOCITIES),
                stacklevel=1,
            )
        section = dict(type="VoxelDetector", classes=classes, **space, in_channels=None)
        section["max_voxels"] = _max_voxels(placed)
        section |= detector_parts(choice, cell, _box_limits(placed)["max_boxes"], moving)
        model = model_text(section, data.in_channels)
    listed = (
        _anchor_table(anchors)
        if "anchors" in section["bbox_head"]
        else f"classes = {literal(classes)}  # others are ignored"
    )
    text = _text(data, listed, voxel_size, point_range, model, bool(start), choice)
    return Proposal(text, report, preview, data.left_out)


def _listed_names(layout: Layout, names: np.ndarray) -> dict[str, str]:
    """What the class lists call the classes that the boxes give as numbers."""
    numbers = [name for name in np.unique(names).tolist() if name.isdecimal()]
    listed = layout.class_names() if numbers else {}
    return {number: listed[int(number)] for number in numbers if int(number) in listed}


def _label_values(name_of: dict[str, str], classes: list[str]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for number, label in zip(name_of, relabelling(list(name_of.values()), classes), strict=True):
        values.setdefault(classes[label], [classes[label]]).append(number)
    return values


def _framing(found: Survey, finest: float, longest: float) -> Encoding:
    # A sensor's frame is kept, unless objects would shrink to under two voxels in it.
    side = np.sqrt(np.median(found.extents()[:, :2].prod(1)))
    if found.share_a_frame() and side / MAX_SIDE < finest * VOXELS_PER_OBJECT / 2:
        return Encoding()
    block = round_size(max(BLOCK_VOXELS * finest, 3 * longest))
    widest = found.extents()[:, :2].max()
    cut = widest > (2 * block if found.too_few_to_split() else max(2 * MAX_SIDE * finest, block))
    return Encoding(recentre=True, block_size=block if cut else None, skip_pits=True)


def _place(found: Survey, encoding: Encoding, values: LabelValues) -> Placed:
    if encoding.recentre:
        reader = replace(found.reader, encoding=encoding)
        boxed = [cloud for cloud in found.filled() if len(cloud.found.boxes)] or found.filled()
        parts = [
            (p.boxes, p.values, np.percentile(p.points[:, :3], [1, 99], axis=0), len(p.points))
            for cloud in spread(boxed, MEASURED_CLOUDS)
            for p in reader.pieces(cloud.frame)[0]
        ]
    else:
        parts = [(c.found.boxes, c.found.names, c.bounds, c.size) for c in found.filled()]
    boxes, names, bounds, sizes = zip(*parts, strict=True)
    if not any(map(len, boxes)):
        raise ValueError("only empty clouds have boxes")
    labels = values.labels(np.concatenate(names))
    all_boxes = np.concatenate(boxes).astype(np.float64)
    return Placed(all_boxes, labels, np.median(bounds, 0), max(map(len, boxes)), max(sizes))


def _grid(
    placed: Placed,
    finest: float,
    sizes: np.ndarray,
    block: float | None,
    start: Start | None,
    choice: Choice,
) -> tuple[list[float], list[float]]:
    """The voxel size and the point range."""
    boxes = placed.boxes
    reach = np.hypot(boxes[:, 3], boxes[:, 4])[:, None] / 2
    if block:
        high = np.full(2, block / 2 + np.percentile(reach, 99))
        low = -high
    else:
        low = np.minimum(np.percentile(boxes[:, :2] - reach, 0.5, axis=0), placed.bounds[0, :2])
        high = np.maximum(np.percentile(boxes[:, :2] + reach, 99.5, axis=0), placed.bounds[1, :2])
        high[1] = max(high[1], -low[1])  # training flips y
        low[1] = -high[1]
    across = round_size(max(finest, np.sqrt((high - low).prod()) / MAX_SIDE))
    sides = start.voxel_size[:2] if start else [across * CELL / choice.cell] * 2
    step = 2 * _cell(start, choice) * np.array(sides)
    low, high = np.floor(low / step) * step, np.ceil(high / step) * step

    spare = sizes[:, 2].min() / 4
    bottom = np.percentile(boxes[:, 2], 1) - spare
    top = np.percentile(boxes[:, 2] + boxes[:, 5], 99) + spare
    up = round_size(max(sizes[:, 2].min() / VOXELS_PER_OBJECT, (top - bottom) / MAX_LEVELS))
    encoder = start and start.model.middle_encoder
    pillars = choice.name == "pointpillars" or isinstance(encoder, PillarEncoder)
    up = start.voxel_size[2] if start and not pillars else up
    bottom, top = np.floor(bottom / up) * up, np.ceil(top / up) * up
    up = float(f"{top - bottom:.6g}") if pillars else up  # a pillar is as high as the range
    return [*sides, up], [float(f"{bound:.6g}") + 0.0 for bound in (*low, bottom, *high, top)]


def _cell(start: Start | None, choice: Choice) -> int:
    """Voxels along a cell of the head's map."""
    if start is None:
        return choice.cell
    encoder, neck = start.model.middle_encoder, start.model.neck
    if neck is None:
        return encoder.stride * math.prod(getattr(start.model.backbone, "strides", ()))
    return encoder.stride * neck.stride


def _head_settings(
    start: Start, anchors: dict[str, dict[str, Any]], placed: Placed, moving: bool
) -> dict[str, Any]:
    """What the folder decides of the checkpoint's head."""
    head = start.model.bbox_head
    if isinstance(head, AnchorHead):
        return {"anchors": anchors, **_box_limits(placed)}
    if isinstance(head, TransFusionHead):
        crowded = {name.casefold() for name in start.section["bbox_head"].get("crowded", ())}
        return {
            "crowded": [name for name in anchors if name.casefold() in crowded],
            "queries": query_count(_box_limits(placed)["max_boxes"]),
            "max_boxes": None,
            "velocity": moving,
        }
    if not isinstance(head, CenterHead):
        return {}
    # Classes that shared a task go on sharing one, and all new ones make one more.
    names = {name.casefold(): name for name in anchors}
    old = ([start.model.classes[label].casefold() for label in task] for task in head.tasks)
    tasks = [[names.pop(name) for name in task if name in names] for task in old]
    tasks = [task for task in (*tasks, list(names.values())) if task]
    own_tasks = {"tasks": tasks if len(head.tasks) > 1 else None}
    return {**own_tasks, "velocity": moving, **_box_limits(placed)}


def _box_limits(placed: Placed) -> dict[str, int]:
    max_boxes = max(100, 3 * placed.most_boxes)
    return {"candidates": 10 * max_boxes, "max_boxes": max_boxes}


def _max_voxels(placed: Placed) -> int:
    return int(np.clip(round_size(2 * placed.most_points), 40_000, 400_000))


def _anchor(size: np.ndarray, placed: Placed, label: int, cell: float) -> dict[str, Any]:
    own = placed.boxes[placed.labels == label]
    z = np.median((own if len(own) else placed.boxes)[:, 2])
    # No anchor overlaps a small object by much, as they stand a cell apart.
    iou = [0.45, 0.6] if size[:2].min() >= 3 * cell else [0.25, 0.4]
    return {"size": [float(f"{side:.3g}") for side in size], "z": float(f"{z:.3g}"), "iou": iou}


def _pipeline(data: Data, point_range: list[float]) -> list[str]:
    upright = data.settings.get("recentre") or data.settings.get("block_size")
    angle = 3.1416 if upright else 0.4
    both_ways = upright or abs(point_range[0] + point_range[3]) < point_range[3] / 2
    steps = [
        f'dict(type="RandomFlip", y=0.5{", x=0.5" if both_ways else ""})',
        f'dict(type="RandomRotate", angle_range=[-{angle}, {angle}])',
        'dict(type="RandomScale", scale_range=[0.95, 1.05])',
        'dict(type="FilterRange", point_range="${point_range}")',
        'dict(type="ShufflePoints")',
    ]
    # Objects are pasted where they stood, which needs the same ground in every cloud.
    classes = data.train.classes
    counts = (
        "dict.fromkeys(classes, 6)" if are_plain(classes) else literal(dict.fromkeys(classes, 6))
    )
    paste = f'dict(type="PasteObjects", fill_to={counts})'
    return steps if upright else [paste, *steps]


def _anchor_table(anchors: dict[str, dict[str, Any]]) -> str:
    rows = "\n".join(
        f"    {tree.quote(name)}: dict(size={one['size']}, z={one['z']}, iou={one['iou']}),"
        for name, one in anchors.items()
    )
    return f"""\
# Each class: its usual length, width and height, the z of its bottom, and the overlaps below
# which an anchor is background and from which it is the object. Other classes are ignored.
anchors = {{
{rows}
}}
{classes_line("anchors", anchors)}"""


def _text(
    data: Data,
    classes: str,
    voxel_size: list[float],
    point_range: list[float],
    model: str,
    fine_tuning: bool,
    choice: Choice,
) -> str:
    block = data.settings.get("block_size")
    cutting = f"\nblock_size = {literal(block)}  # clouds are cut into columns this wide"
    epochs = int(np.clip(TRAINED_SAMPLES / len(data.train), 10, 1000))
    return f"""\
{data.header()}

{classes}
{data.fields()}
point_range = {literal(point_range)}  # the lowest x, y, z, then the highest
voxel_size = {literal(voxel_size)}{cutting if block else ""}

{model}

{data.datasets(_pipeline(data, point_range), ["block_size"])}
metric = dict(type="BoxAPMetric", classes="${{classes}}", iou_threshold=0.5)

{recipe(epochs, 2, fine_tuning, choice)}
"""
