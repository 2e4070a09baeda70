"""Reading a cloud in any format."""

from collections.abc import Callable
from pathlib import Path

from mmsparse.io import arrays, delimited, e57, las, pcd, ply, scans, scene_folders
from mmsparse.io.cloud import Columns, PointCloud, make_cloud
from mmsparse.io.las_crs import read_crs
from mmsparse.io.las_layout import read_layout
from mmsparse.utils.files import StrPath

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".xyz", ".asc", ".pts")
READERS: dict[str, Callable[[Path], Columns]] = {
    ".las": las.read,
    ".laz": las.read,
    ".e57": e57.read,
    ".ply": ply.read,
    ".pcd": pcd.read,
    ".bin": scans.read,
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    **dict.fromkeys(TEXT_SUFFIXES, delimited.read),
}
POINT_SUFFIXES = tuple(READERS)
"""The suffixes that `read_points` reads."""


def read_points(
    path: StrPath, width: int | None = None, *, usual_width: int = scans.KITTI_WIDTH
) -> PointCloud:
    """Reads a cloud in the format that its suffix names.

    Args:
        path: The file, with one of `POINT_SUFFIXES`. A `coord.npy` is read with the fields beside
            it, as Pointcept keeps them.
        width: How many values a point has in a `.bin` scan, from 3 up: x, y, z, `intensity`,
            `ring`, `column_6` and so on. Other formats state their own and ignore it.
        usual_width: The width where `width` is None and the name is not `*.pcd.bin`, which has
            five. Unlike `width`, these two are refused where the contents speak against them.

    Returns:
        The points whose coordinates are finite, with their other fields.

    Raises:
        ValueError: The file is damaged, ambiguous or past the limits. The message names it.
    """
    path = Path(path)
    columns = read_columns(path, width, usual_width=usual_width)
    return make_cloud(
        path, columns, read_crs(read_layout(path)).units if las.is_las(path) else None
    )


def read_columns(
    path: Path, width: int | None = None, *, usual_width: int = scans.KITTI_WIDTH
) -> Columns:
    """Every row of a file, by field name. The arguments are those of `read_points`."""
    if scene_folders.is_scene(path):
        return scene_folders.read(path)
    if (read := READERS.get(path.suffix.lower())) is None:
        raise ValueError(
            f"{path}: not a kind of cloud that can be read: {' '.join(POINT_SUFFIXES)}"
        )
    return scans.read(path, width, usual_width) if read is scans.read else read(path)
