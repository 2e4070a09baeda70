"""What `mmsparse show` does."""

import re
from collections.abc import Sequence
from pathlib import Path

from mmsparse.datasets.folder.file_kinds import plain_stem
from mmsparse.io import is_recording
from mmsparse.io.fields import plain_name
from mmsparse.io.labelled_copy import check_not_input
from mmsparse.io.scene_folders import COORD
from mmsparse.utils.checks import check_fraction, check_sizes
from mmsparse.visualization import page
from mmsparse.visualization.annotations import Wanted, annotate
from mmsparse.visualization.draw import is_page, most_points
from mmsparse.visualization.labellings import ERRORS, share_wrong
from mmsparse.visualization.own_pictures import check_replaceable
from mmsparse.visualization.picture import save_picture
from mmsparse.visualization.playback import points_drawn, save_playback
from mmsparse.visualization.sources import Source, file_source, folder_sources, recording_sources


def show(
    cloud: Path,
    out: Path | None,
    boxes: Path | None,
    labels: Path | None,
    field: str | None,
    classes: Sequence[str] | None,
    min_score: float,
    bin_width: int | None,
    alone: bool,
    topic: str | None,
    frames: str | None,
    max_size: float | None,
) -> str:
    """Takes the command's options, and gives a line on what was drawn."""
    path, boxes, labels = cloud.expanduser(), _given(boxes), _given(labels)
    path = path / COORD if (path / COORD).is_file() else path  # such a folder is one cloud
    min_score = check_fraction("--min-score", min_score)
    wanted = Wanted(boxes, labels, field and plain_name(field), classes, min_score, alone)
    max_bytes = page.MAX_BYTES
    if max_size is not None:
        max_bytes = int(1e6 * check_sizes("--max-size", [max_size], 1)[0])
    if topic and not is_recording(path):
        raise ValueError(f"--topic is for a recording, and {path} is none")
    if not (is_recording(path) or path.is_dir()):
        if frames:
            raise ValueError(f"--frames is for a folder or a recording, and {path} is neither")
        out = _output(out, f"{plain_stem(path)}_view.png", path)
        return f"{out}: {_save_one(out, file_source(path, bin_width), wanted, max_bytes)}"

    is_folder = not is_recording(path)
    sources = folder_sources(path, bin_width) if is_folder else recording_sources(path, topic)
    chosen = _chosen(frames or ":", sources.total)
    out = _output(out, f"{sources.name}_view.html", path)
    if len(chosen) == 1:
        return f"{out}: {_save_one(out, next(sources.pick(chosen)), wanted, max_bytes)}"
    if not is_page(out):
        raise ValueError(
            f"{path} has {len(chosen):,} frames, and a picture shows one: choose it with "
            "--frames N, or let --out end in .html"
        )
    return f"{out}: {save_playback(out, sources, chosen, wanted, max_bytes)}"


def _given(path: Path | None) -> Path | None:
    if path is not None and not (path := path.expanduser()).exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    return path


def _output(out: Path | None, default: str, source: Path) -> Path:
    out = (out or Path(default)).expanduser()
    check_not_input(source, out)
    check_replaceable(out, "--out")
    return out


def _chosen(frames: str, total: int) -> range:
    """From `N`, or from `START:STOP` and `START:STOP:STEP` as Python slices."""
    if not re.fullmatch(r"\d+|\d*:\d*(:[1-9]\d*)?", frames, re.ASCII):
        raise ValueError(f"--frames must be like 12, 100:200 or 100:200:5, not {frames!r}")
    numbers = [int(part) if part else None for part in frames.split(":")]
    chosen = range(total)[slice(*numbers) if ":" in frames else slice(int(frames), int(frames) + 1)]
    if not chosen:
        raise ValueError(f"--frames {frames} has none of the {total:,} frames, which count from 0")
    return chosen


def _save_one(out: Path, source: Source, wanted: Wanted, max_bytes: int) -> str:
    scene, origins, lacking = annotate(source, wanted, most_points(out))
    for why in lacking.values():
        raise FileNotFoundError(why)
    verdicts = [share_wrong(one) for one in scene.labellings if one.name == ERRORS]
    if is_page(out):
        drawn, _ = page.save_frames(out, [scene], 1, scene.title, "".join(verdicts), max_bytes)
    else:
        drawn = len(scene.xyz)
        save_picture(out, scene)
    return "; ".join([points_drawn(drawn, scene.total), *origins, *verdicts])
