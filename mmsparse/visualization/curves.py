"""Curves of a run's losses and scores."""

import json
import struct
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from mmsparse.visualization.own_pictures import check_replaceable, save_figure

Curves = Mapping[str, Mapping[int, float]]  # by name and step

MAX_CURVES = 10  # in a panel; there are as many colours
_NOT_LOSSES = {"lr", "grad_norm", "skipped", "steps_per_second"}
# The first release left its curves unmarked. They are known by the size in their PNG header.
_UNMARKED_SIZES = {struct.pack(">II", 460 * panels, 380) for panels in (1, 2, 3)}


def curves_file(folder: Path) -> Path:
    """A work folder's curves.png. Raises FileExistsError if that is a file of the user's."""
    path = folder / "curves.png"
    is_of_a_run = path.is_file() and (folder / "scalars.jsonl").exists()
    if not (is_of_a_run and path.read_bytes()[16:24] in _UNMARKED_SIZES):
        check_replaceable(path, "--work-dir")
    return path


def draw_records(folder: Path) -> None:
    """Writes a work folder's curves.png from its scalars.jsonl."""
    if history := read_history(folder / "scalars.jsonl"):
        try:
            draw_curves(curves_file(folder), history.get("train"), history.get("val"))
        except FileExistsError as error:  # put there during the run, which should go on
            warnings.warn(f"the curves are not drawn: {error}", stacklevel=1)


def read_history(path: Path) -> dict[str, Any]:
    """scalars.jsonl by kind, name and step, less the steps that a resumed run repeated."""
    kept: dict[str, list[tuple[int, dict[str, float]]]] = {"train": [], "val": []}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            record = json.loads(line)
            kind = "train" if "train" in record else "val"
            step = int(record["step"])
            values = {k: v for k, v in record[kind].items() if isinstance(v, int | float)}
        except (AttributeError, KeyError, TypeError, ValueError):  # cut short by a kill
            continue
        for name, rows in kept.items():
            while rows and rows[-1][0] >= step + (kind == "val" and name == "train"):
                rows.pop()
        kept[kind].append((step, values))
    history: dict[str, Any] = {}
    for kind, rows in kept.items():
        for step, values in rows:
            for name, value in values.items():
                history.setdefault(kind, {}).setdefault(name, {})[step] = value
    return history


def draw_curves(path: Path, train: Curves | None, val: Curves | None) -> None:
    """A PNG with a panel each for the losses, the learning rate and the scores."""
    train, val = train or {}, val or {}
    # Short names are the summaries, and long ones their parts.
    scores = sorted(val, key=lambda name: name.count("/"))
    scores = [name for name in scores if not name.endswith(("/precision", "/recall"))]
    panels = {
        "Loss": {name: curve for name, curve in train.items() if name not in _NOT_LOSSES},
        "Learning rate": {name: train[name] for name in train.keys() & {"lr"}},
        "Validation, %": {name: val[name] for name in scores},
    }
    panels = {title: curves for title, curves in panels.items() if curves}
    figure = Figure(figsize=(4.6 * len(panels), 3.8))
    figure.subplots_adjust(left=0.16 / len(panels), right=0.985, bottom=0.13, wspace=0.24)
    for index, (title, curves) in enumerate(panels.items(), 1):
        _draw_panel(figure.add_subplot(1, len(panels), index), title, curves)
    save_figure(path, figure, dpi=100)


def _draw_panel(axes: Any, title: str, curves: Curves) -> None:
    names = list(curves)[:MAX_CURVES]
    lines = [
        axes.plot(*zip(*curves[name].items(), strict=True), ".-", markersize=4)[0] for name in names
    ]
    axes.set(title=title, xlabel="step")
    axes.grid(alpha=0.3)
    if title == "Loss" and any(value > 0 for name in names for value in curves[name].values()):
        axes.set_yscale("log", nonpositive="mask")
    if names != ["lr"]:
        # Class names are the user's text, not formulas.
        axes.legend(lines, [name.replace("$", r"\$") for name in names], fontsize=7)
