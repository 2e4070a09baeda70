"""Results as Markdown tables and as a plot."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .timing import Row

_PLOTTED = {
    "gpu-inference": "GPU inference",
    "gpu-training": "GPU training step",
    "gpu-layers": "GPU layer, forward + backward",
    "maps": "Kernel map",
    "cpu-inference": "CPU inference",
}


def with_speedups(row: Row) -> Row:
    peer = row.get("spconv ms")
    names = {"mmsparse ms": "speed-up", "eager ms": "eager speed-up", "face ms": "face speed-up"}
    return row | {name: peer / row[key] for key, name in names.items() if peer and key in row}


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def table(name: str, rows: list[Row]) -> str:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns)]
    lines += [[_cell(row.get(column, "")) for column in columns] for row in rows]
    text = f"### {name}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)
    if name == "gpu-layers" and "speed-up" in columns:
        mean = statistics.geometric_mean(row["speed-up"] for row in rows)
        text += f"\nGeometric mean of the speed-ups: {mean:.2f}\n"
    return text


def plot(results: Mapping[str, list[Row]], path: Path) -> None:
    """Draws the speed-ups over spconv, if there are any."""
    groups = {
        title: rows
        for name, title in _PLOTTED.items()
        if (rows := [row for row in results.get(name, []) if "speed-up" in row])
    }
    if not groups:
        return
    heights = [len(rows) for rows in groups.values()]
    figure = Figure(
        figsize=(7, 0.24 * sum(heights) + 0.42 * len(groups) + 0.6), layout="constrained"
    )
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, rows) in zip(panels, groups.items(), strict=True):
        details = [
            f", {row['threads']} threads"
            if "threads" in row
            else f", {row['voxels'] // 1000}k voxels"
            for row in rows
        ]
        labels = [row["case"] + detail for row, detail in zip(rows, details, strict=True)]
        bars = panel.barh(labels, [row["speed-up"] for row in rows], color="#2a6fb0", height=0.7)
        panel.bar_label(bars, fmt="%.1f", padding=3)
        panel.axvline(1, color="#d1495b", linewidth=1)
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("times as fast as spconv (the red line)")
    figure.savefig(path, dpi=110)
