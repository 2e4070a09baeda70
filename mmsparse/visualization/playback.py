"""The frames of a folder or a recording as one page, of which one is in memory at a time."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mmsparse.io.box_exports import cloud_folder
from mmsparse.utils.progress import track
from mmsparse.visualization import page
from mmsparse.visualization.annotations import Wanted, annotate
from mmsparse.visualization.labellings import printable
from mmsparse.visualization.scene import Scene
from mmsparse.visualization.sources import Sources


def save_playback(
    out: Path, sources: Sources, chosen: range, wanted: Wanted, max_bytes: int
) -> str:
    """Frames and points are left out evenly to fit `max_bytes`. Gives a line on what was drawn."""
    for option, given in (("--boxes", wanted.boxes), ("--labels", wanted.labels)):
        if given is not None and not (given.is_dir() or cloud_folder(given)):
            raise NotADirectoryError(f"{given} is no folder, which {option} needs for many frames")
    first = annotate(next(sources.pick(chosen)), wanted, page.MAX_DRAWN_POINTS)
    indices = chosen[:: math.ceil(len(chosen) / page.frames_that_fit(first.scene, max_bytes))]
    note = f"{len(indices):,} frames"
    if len(indices) < sources.total:
        note = f"{len(indices):,} of {sources.total:,} frames"
        note += f", one in {indices.step:,}" if indices.step > 1 else ""
    having: Counter[str] = Counter()
    lacking: Counter[Path] = Counter()

    def scenes() -> Iterator[Scene]:
        for index, source in zip(track(indices, "Drawing"), sources.pick(indices), strict=True):
            found = annotate(source, wanted, page.MAX_DRAWN_POINTS)
            lacking.update(found.lacking.keys())
            having["boxes"] += bool(found.scene.groups)
            having["point labels"] += bool(found.scene.labellings)
            yield replace(found.scene, index=index)
        for folder, frames in lacking.items():
            if frames == len(indices):
                raise FileNotFoundError(f"{first.lacking[folder]}, nor one for any other frame")

    title = printable(sources.name)
    drawn, total = page.save_frames(out, scenes(), len(indices), title, note, max_bytes)
    parts = [note, points_drawn(drawn, total)]
    parts += [f"{what} in {frames:,} frames" for what, frames in (+having).items()]
    parts += [f"no file in {folder} for {frames:,} frames" for folder, frames in lacking.items()]
    if drawn < total or len(indices) < len(chosen):
        parts.append(f"thinned to {max_bytes / 1e6:g} MB (--max-size or --frames shows more)")
    return "; ".join(parts)


def points_drawn(drawn: int, total: int) -> str:
    return f"{drawn:,} of {total:,} points" if drawn < total else f"{total:,} points"
