"""The boxes that `show` draws with a cloud."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mmsparse import io
from mmsparse.datasets.folder.file_kinds import holds_boxes
from mmsparse.io.box_exports import cloud_folder
from mmsparse.visualization.nearby import agreed, readable


def find_boxes(
    cloud: Path, named: Sequence[Sequence[Path]], near: Sequence[Path], min_score: float
) -> dict[Path, io.Boxes]:
    """The boxes of each list of `named` files, by file. The files of one list must agree.

    Under detections go the true boxes of the files `near` the cloud.
    """
    read = partial(io.read_boxes, cloud=cloud)
    files: dict[Path, io.Boxes] = {}
    for paths in named:
        files = agreed({path: read(path) for path in paths}, _same, "--boxes FILE") | files
    # Finding nothing is a result too, beside which the true boxes are white.
    files |= {path: replace(one, scores=np.zeros(0)) for path, one in files.items() if not len(one)}
    if all(boxes.scores is not None for boxes in files.values()):
        used = [path for paths in named for path in paths]
        others = (path for path in near if not any(map(path.samefile, used)))
        way_out = "--alone" if used else "--boxes FILE"
        files = agreed(readable(read, others), _same, way_out) | files
    return {path: _confident(boxes, min_score) for path, boxes in files.items()}


def is_box_file(path: Path) -> bool:
    """For a file that might as well hold the labels of points, such as a table of numbers."""
    if path.suffix.lower() == ".json" or cloud_folder(path):
        return True
    try:
        return holds_boxes(path) and io.read_boxes(path) is not None
    except ValueError:
        return False


def _same(a: io.Boxes, b: io.Boxes) -> bool:
    """To the decimals that a text file keeps."""
    return a.names == b.names and np.allclose(a.boxes, b.boxes, rtol=0, atol=0.01)


def _confident(boxes: io.Boxes, min_score: float) -> io.Boxes:
    return boxes if boxes.scores is None or not min_score else boxes[boxes.scores >= min_score]
