"""What our box JSON says of its whole frame."""

from pathlib import Path
from typing import NamedTuple

from mmsparse.io.box_exports import cloud_folder
from mmsparse.io.box_json import FORMAT, load_json
from mmsparse.utils.checks import check_point_range


class BoxNotes(NamedTuple):
    """`write_boxes` describes these."""

    stamp: int | None = None
    point_range: tuple[float, ...] | None = None


def read_box_notes(path: Path) -> BoxNotes:
    """Files of other formats have none."""
    top = load_json(path) if path.suffix.lower() == ".json" and not cloud_folder(path) else None
    if not isinstance(top, dict) or top.get("format") != FORMAT:
        return BoxNotes()
    stamp, point_range = top.get("stamp"), top.get("point_range")
    stamp = int(stamp) if isinstance(stamp, float) and stamp.is_integer() else stamp
    if stamp is not None and type(stamp) is not int:
        raise ValueError(f"{path}: its stamp is {stamp!r:.40}, not a whole number of nanoseconds")
    try:
        return BoxNotes(stamp, None if point_range is None else check_point_range(point_range))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
