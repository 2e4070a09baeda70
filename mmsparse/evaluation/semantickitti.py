"""Point labels in the layout that SemanticKITTI's benchmark takes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmsparse.datasets import SemanticKittiDataset
from mmsparse.evaluation.base import Record
from mmsparse.io.scans import KITTI_WIDTH
from mmsparse.structures.sample import name_of
from mmsparse.utils.files import atomic_write


def write_submission(
    folder: Path, sample: Record, labels: np.ndarray, classes: Sequence[str]
) -> None:
    """Writes `sequences/NN/predictions/FRAME.label`, with a raw class id for each row of the scan.

    A row that is not finite, and a label of -1, get the id 0.
    """
    meta = sample.get("meta", {})
    if "semantickitti_scan" not in meta:
        raise ValueError(
            f"result_dir is for SemanticKITTI's benchmark, and {name_of(sample)} is not from a "
            "SemanticKittiDataset. `mmsparse predict` writes the labels of any cloud"
        )
    scan, width = meta["semantickitti_scan"]
    rows = np.fromfile(scan, "<f4").reshape(-1, width or KITTI_WIDTH)[:, :KITTI_WIDTH]
    finite = np.isfinite(rows).all(1)
    if len(labels) != finite.sum() or not np.array_equal(rows[finite, :3], sample["points"][:, :3]):
        raise ValueError(
            f"result_dir needs a label for each point of {scan} in its order, but "
            "val_dataset.pipeline has changed the points"
        )
    values = SemanticKittiDataset.encoding({"classes": classes}, KITTI_WIDTH).values or ()
    ids = np.zeros(len(rows), "<u4")
    ids[finite] = np.take([*values, 0], labels)
    sequence, frame = sample["id"].split("/")
    with atomic_write(folder / f"sequences/{sequence}/predictions/{frame}.label") as file:
        file.write(ids.tobytes())
