"""The unit of length that a folder's segmentor works in."""

from collections import Counter
from collections.abc import Sequence

from mmsparse.autoconfig.survey import warn_of
from mmsparse.datasets.base import check_files
from mmsparse.datasets.folder.layout import Frame
from mmsparse.io.las import is_las
from mmsparse.io.las_crs import read_crs
from mmsparse.io.las_layout import read_layout


def stated_unit(frames: Sequence[Frame]) -> float | None:
    """The metres in the unit of x and y that most of the clouds state, if any does."""
    units: dict[str, float] = {}

    def note(frame: Frame) -> None:
        if is_las(frame.cloud) and (stated := read_crs(read_layout(frame.cloud)).units):
            units[frame.name] = stated[0]

    check_files(frames, lambda frame: [lambda: note(frame)])
    if not units:
        return None
    counts = Counter(units.values())
    unit = max(counts, key=lambda one: (counts[one], one))
    if len(counts) > 1:
        silent = [frame.name for frame in frames if frame.name not in units]
        warn_of(silent, f"no coordinate system, so lengths are taken for units of {unit:g} m")
    return unit
