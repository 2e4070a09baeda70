"""A config for point labels."""

import warnings
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mmsparse.autoconfig import airborne
from mmsparse.autoconfig.architectures import FAVOUR_RARE, Choice, segmentor_parts
from mmsparse.autoconfig.start import Start
from mmsparse.autoconfig.survey import Survey, spread, survey, warn_of
from mmsparse.autoconfig.text import (
    Data,
    Proposal,
    classes_line,
    literal,
    model_text,
    recipe,
    round_size,
)
from mmsparse.autoconfig.units import stated_unit
from mmsparse.config import tree
from mmsparse.datasets.folder.layout import Frame, Layout
from mmsparse.datasets.folder.reading import Reader
from mmsparse.io import PointCloud
from mmsparse.io.class_lists import ASPRS
from mmsparse.io.las import is_las
from mmsparse.utils.tables import Table, format_table

MAX_CLASSES = 256
RARE_POINTS, RARE_SHARE = 5000, 0.001  # a class below both is left out
POINTS_PER_VOXEL = 2.0
MEASURED_POINTS, MEASURED_CLOUDS = 100_000, 24  # of those that the voxel size is found on
BLOCK_VOXELS = 40  # along a side
WHOLE_POINTS = 300_000  # larger clouds are cut up
TRAINED_POINTS = 20_000_000  # in all epochs together: a few minutes of a CPU

_MEANINGS = {
    "block_size": "clouds are cut into columns this wide",
    "block_overlap": "in prediction they reach this far past their sides",
    "unit": "metres in a unit of length. Files that state another are converted",
    "terrain": "z is the height above the ground",
    "skip_noise": "which is found without points that are marked as noise",
}


class Labels(NamedTuple):
    counts: dict[Any, int]
    voxel: float | None


def propose(layout: Layout, reader: Reader, start: Start | None, choice: Choice) -> Proposal:
    """The config for a folder of labelled points, with the model of `start` or else of `choice`."""
    labelled = [frame for frame in layout.frames if reader.is_labelled(frame)]
    measured = {frame.name for frame in spread(labelled, MEASURED_CLOUDS)}

    def inspect(frame: Frame, cloud: PointCloud) -> Labels:
        values, counts = np.unique(reader.point_values(frame, cloud), return_counts=True)
        voxel = voxel_size(cloud.xyz) if frame.name in measured else None
        return Labels(dict(zip(values.tolist(), counts.tolist(), strict=True)), voxel)

    unit = stated_unit(labelled)
    reader = replace(reader, encoding=replace(reader.encoding, unit=unit))
    found = survey(layout, reader, inspect)
    counts: Counter[Any] = sum((Counter(cloud.found.counts) for cloud in found.clouds), Counter())
    names, unused = _classes(found, counts)
    label_values = _by_name({v: name for v, name in names.items() if v not in unused})
    voxel, block, from_above = _sizes(found, max(start.voxel_size[:2]) if start else 0, unit)
    # Ground and what grows on it differ in height by less than the points' spacing.
    flat = np.median(found.extents()[:, 2] / found.extents()[:, :2].max(1).clip(1e-9)) < 0.5
    flat = from_above or (flat and not found.share_a_frame())
    sizes = [voxel, voxel, voxel / 2 if flat else voxel]
    sizes = start.voxel_size if start else sizes
    placing = _placing(found, block, unit) | (airborne.settings(found, unit) if from_above else {})
    label_field = {"label_field": field} if (field := reader.encoding.label_field) else {}
    data = Data(found, list(label_values), label_values=label_values, **label_field, **placing)

    points = sum(cloud.size for cloud in found.clouds)
    epochs, batch_size = _length_of_training(data, points)

    rows = [f"    {tree.quote(name)}: {literal(value)}," for name, value in label_values.items()]
    rows += [f"    # {tree.quote(names[v])}: {literal(v)},  # {why}" for v, why in unused.items()]
    table: Table = [["class", "value", "points", "%", ""]]
    for value, name in names.items():
        share, note = 100 * counts[value] / points, "left out" if value in unused else ""
        table.append([name, str(value), f"{counts[value]:,}", share, note])
    cutting = f"in blocks of {block:g}" if block else "whole"
    cutting += ", measured from the ground" * from_above
    report = (
        f"Segmentation: {len(found.clouds)} clouds, {points:,} points, labels in "
        f"{f'the field {field}' if field else 'files of their own'}\n\n{format_table(table)}\n\n"
        f"Voxels of {literal(sizes)}, clouds {cutting}; {data.split}"
    )
    if from_above and unit is None:
        report += (
            "\nNo file states its unit, so the config takes it for metres: if not, edit `unit`"
        )
    if start:
        fields = data.settings["fields"]
        classes, width = list(label_values), 3 + len(fields)
        section = start.fitted(classes=classes, voxel_size=sizes, in_channels=width)
        section = _weighted(section) | ({"aligned": True} if block else {})
        model, report = start.text(section), f"{report}\n\n{start.report(section, fields)}"
    else:
        section = dict(type="VoxelSegmentor", classes=None, voxel_size=sizes, in_channels=None)
        model = model_text(section | segmentor_parts(choice, airborne.NEIGHBOURS * from_above))
    text = _text(data, rows, sizes, model, recipe(epochs, batch_size, bool(start), choice))
    return Proposal(text, report, _preview(found, names), data.left_out)


def voxel_size(xyz: np.ndarray) -> float | None:
    """The size at which a voxel has about `POINTS_PER_VOXEL` distinct points."""
    if len(xyz) > MEASURED_POINTS * 2:  # a patch, as thinning would change the density
        distance = np.abs(xyz[:, :2] - xyz[len(xyz) // 2, :2]).max(1)
        xyz = xyz[np.argpartition(distance, MEASURED_POINTS)[:MEASURED_POINTS]]
    if len(xyz) < 10 or not (span := np.ptp(np.percentile(xyz, [1, 99], axis=0), axis=0).max()):
        return None
    xyz = xyz - np.median(xyz, 0)

    def voxels(size: float) -> int:
        x, y, z = np.floor(xyz / size).clip(-(2**20), 2**20 - 1).astype(np.int64).T
        return len(np.unique((x << 42) + (y << 21) + z))

    low, high = span * 1e-5, span / 8
    wanted = voxels(low) / POINTS_PER_VOXEL
    for _ in range(8):
        middle = np.sqrt(low * high)
        low, high = (middle, high) if voxels(middle) > wanted else (low, middle)
    return float(high)


def _placing(found: Survey, block: float | None, unit: float | None) -> dict[str, Any]:
    """The dataset's settings that say where a sample's origin is, and its unit."""
    stated = {"unit": unit} if unit else {}
    if not block:
        return {"recentre": not found.share_a_frame(), **stated}
    return {"block_size": block, "block_overlap": round_size(block * 2 / 3), **stated}


def _sizes(
    found: Survey, least_voxel: float, unit: float | None
) -> tuple[float, float | None, bool]:
    """Of a voxel, of a block if the clouds need cutting, and whether they are airborne."""
    measured = float(np.median([c.found.voxel for c in found.clouds if c.found.voxel] or 1))
    from_above = airborne.is_airborne(found, measured, unit)
    voxel = max(round_size(measured * (airborne.COARSER if from_above else 1)), least_voxel)
    small = max(cloud.size for cloud in found.clouds) <= WHOLE_POINTS
    if small and not found.too_few_to_split() and not from_above:
        return voxel, None, False
    widest = voxel * (airborne.BLOCK_VOXELS if from_above else BLOCK_VOXELS)
    # Small enough to give a handful of blocks to validate on.
    area = found.extents()[:, :2].prod(1).sum()
    return voxel, round_size(max(min(widest, np.sqrt(area / 16)), 4 * voxel)), from_above


def _length_of_training(data: Data, points: int) -> tuple[int, int]:
    """The epochs and the batch size."""
    if data.settings.get("terrain"):
        batch_size = airborne.BATCH_SIZE
        epochs = airborne.STEPS * batch_size / len(data.train)
    else:
        per_sample = points * 0.8 / len(set(data.train.ids))
        batch_size = int(np.clip(round(20_000 / per_sample), 2, 8))
        epochs = min(TRAINED_POINTS / per_sample, 2000 * batch_size) / len(data.train)
    return int(max(epochs, 10)), batch_size


def _classes(found: Survey, counts: Counter[Any]) -> tuple[dict[Any, str], dict[Any, str]]:
    """The name of each value, and why some are left out."""
    if len(counts) > MAX_CLASSES:
        raise ValueError(
            f"the labels have {len(counts):,} values, more than the limit of {MAX_CLASSES} "
            "classes; are they instance numbers, or the wrong field?"
        )
    if len(set(map(type, counts))) > 1:
        raise ValueError("some clouds are labelled with numbers and others with names")
    known = ASPRS if _uses_asprs(found) else found.layout.class_names()
    names = {v: v if isinstance(v, str) else known.get(v, f"class {v}") for v in sorted(counts)}
    unused, rare = {}, []
    for value, count in sorted(counts.items()):
        if _means_no_label(value, counts, found):
            unused[value] = "means no label"
        elif count < min(RARE_POINTS, RARE_SHARE * counts.total()):
            unused[value] = f"only {count:,} points"
            rare.append(f"{names[value]} ({count:,})")
    warn_of(rare, "too few points to learn, so left out of the config's classes")
    if len(names) - len(unused) < 2:
        raise ValueError(
            f"the labels have fewer than two classes: their values are {sorted(counts)}"
        )
    unlabelled = [c.frame.name for c in found.filled() if c.found.counts.keys() <= unused.keys()]
    warn_of(unlabelled, "no labelled point")
    return names, unused


def _means_no_label(value: Any, counts: Counter[Any], found: Survey) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if value == 255 and not found.layout.class_lists:
        return max(counts.keys() - {255}, default=0) < 128
    return value < 0 or (value == 0 and _uses_asprs(found))


def _uses_asprs(found: Survey) -> bool:
    all_las = all(is_las(cloud.frame.cloud) for cloud in found.clouds)
    by_field = found.reader.encoding.label_field == "classification"
    return all_las and by_field and not found.layout.class_lists


def _by_name(names: dict[Any, str]) -> dict[str, Any]:
    """Values of one name, in any letter case, are one class."""
    spelling: dict[str, str] = {}
    values: dict[str, list[Any]] = {}
    for value, name in names.items():
        if (first := spelling.setdefault(name.casefold(), name)) != name:
            warnings.warn(f"{first} and {name} differ only in case: one class", stacklevel=1)
        values.setdefault(first, []).append(value)
    return {name: own if len(own) > 1 else own[0] for name, own in values.items()}


def _preview(found: Survey, names: dict[Any, str]) -> dict:
    frame = max(found.filled(), key=lambda cloud: len(cloud.found.counts)).frame
    cloud = found.reader.cloud(frame)
    present, labels = np.unique(found.reader.point_values(frame, cloud), return_inverse=True)
    class_names = [names[v] for v in present.tolist()]
    return {"cloud": cloud, "labels": labels, "class_names": class_names, "title": frame.name}


def _weighted(section: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's model, with more weight for rare classes in its cross-entropy."""
    head = section.get("decode_head") or {"type": "LinearHead"}
    if head["type"] != "LinearHead":
        return section
    losses = head.get("losses") or {"type": "CrossEntropyLoss"}
    losses = [
        loss | {"favour_rare": FAVOUR_RARE} if loss["type"] == "CrossEntropyLoss" else loss
        for loss in (losses if isinstance(losses, list) else [losses])
    ]
    return section | {"decode_head": head | {"losses": losses}}


def _pipeline(settings: dict[str, Any]) -> list[str]:
    steps = [
        'dict(type="RandomFlip", y=0.5)',
        'dict(type="RandomRotate", angle_range=[-3.1416, 3.1416])',
    ]
    if "block_size" in settings:  # a block comes with its surroundings
        steps.insert(0, f'dict(type="RandomBlock", size={settings["block_size"]:g})')
    if settings.get("terrain"):
        return [*steps, *airborne.transforms(settings["unit"], settings["fields"])]
    return [
        *steps,
        'dict(type="RandomScale", scale_range=[0.9, 1.1])',
        'dict(type="ShufflePoints")',
    ]


def _text(data: Data, rows: list[str], sizes: list[float], model: str, tail: str) -> str:
    shared = [name for name in _MEANINGS if name in data.settings]
    lines = [f"{name} = {data.settings[name]!r}  # {_MEANINGS[name]}" for name in shared]
    newline = "\n"
    return f"""\
{data.header()}

# Each class and its value in the files, or a list of values. Other points are ignored.
label_values = {{
{newline.join(rows)}
}}
{classes_line("label_values", data.settings["label_values"])}
{data.fields()}
{newline.join([f"voxel_size = {literal(sizes)}", *lines])}

{model}

{data.datasets(_pipeline(data.settings), ["label_values", *shared])}
metric = dict(type="SegmentationMetric", classes="${{classes}}")

{tail}
"""
