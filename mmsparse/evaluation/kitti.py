"""KITTI's scores, for folders of text files and for a model's predictions."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.evaluation.base import Metric, Record, Scores, name_of
from mmsparse.evaluation.kitti_ap import DIFFICULTIES, MIN_OVERLAP, kitti_ap
from mmsparse.io.kitti import (
    KittiObjects,
    kitti_spelling,
    read_objects,
    warn_of_strange_types,
    write_results,
)
from mmsparse.registry import METRICS
from mmsparse.utils.files import StrPath, list_stems
from mmsparse.utils.progress import track
from mmsparse.utils.tables import Table

# Predictions whose bottom centre lies outside are dropped, as for mmdetection3d's figures.
SCORED_FROM, SCORED_TO = (0, -40, -3), (70.4, 40, 0)


def evaluate_kitti(label_dir: StrPath, result_dir: StrPath) -> dict[str, Any]:
    """Scores a folder of KITTI result files against the label files of the same names.

    The frames are those with a result file, so one without detections needs an empty file.

    Returns:
        `["AP40" | "AP11"]["3d" | "bev" | "2d"]["Car" | "Pedestrian" | "Cyclist"]`, each a list of
        the easy, moderate and hard AP in percent; also `frames`, `difficulties` and `min_overlap`.
    """
    label_dir, result_dir = Path(label_dir).expanduser(), Path(result_dir).expanduser()
    labelled, frames = _list_frames(label_dir), _list_frames(result_dir)
    if unlabelled := frames - labelled:
        raise FileNotFoundError(
            f"{label_dir / min(unlabelled)}.txt: missing; {len(unlabelled)} of the {len(frames)} "
            f"files in {result_dir} have no labels"
        )
    if skipped := labelled - frames:
        warnings.warn(
            f"{len(skipped)} of {len(labelled)} labelled frames, such as {min(skipped)}, have no "
            f"file in {result_dir} and are not scored; no detections is an empty file",
            stacklevel=2,
        )
    labels: list[KittiObjects] = []
    results: list[KittiObjects] = []
    first_file_of_type: dict[str, Path] = {}
    for frame in track(sorted(frames), "Reading labels and results"):
        for folder, files in ((label_dir, labels), (result_dir, results)):
            path = folder / f"{frame}.txt"
            files.append(read_objects(path, scored=files is results))
            for name in files[-1].types.tolist():
                first_file_of_type.setdefault(name, path)
    warn_of_strange_types(first_file_of_type)
    return kitti_ap(labels, results)


def _list_frames(folder: Path) -> set[str]:
    if frames := list_stems(folder, ".txt"):
        return frames
    raise FileNotFoundError(f"{folder}: {'no .txt files' if folder.is_dir() else 'no such folder'}")


@METRICS.register_module()
class KittiMetric(Metric):
    """KITTI's AP for samples of a `KittiDataset` and predictions in the LiDAR frame.

    Keys look like `Car/3d_AP40_moderate`, and `mean/3d_AP40_moderate` for the mean of the classes.

    Args:
        classes: The names of the predicted labels. Car, Pedestrian and Cyclist are scored.
        result_dir: If given, a KITTI result file for each frame is written there. The test split,
            which has no labels, gives these files and no scores.
    """

    def __init__(self, classes: Sequence[str], result_dir: StrPath | None = None) -> None:
        super().__init__(classes)
        self.result_dir = None if result_dir is None else Path(result_dir).expanduser()
        self._types = np.array([kitti_spelling(name) for name in self.classes])
        if not MIN_OVERLAP.keys() & set(self._types):
            raise ValueError(
                f"KITTI scores {', '.join(MIN_OVERLAP)}, and classes has none of them: "
                f"{classes!r}; BoxAPMetric takes any class"
            )

    def _summarise(
        self, sample: Record, prediction: Record
    ) -> tuple[KittiObjects | None, KittiObjects]:
        meta = sample.get("meta", {})
        if "camera" not in meta:
            raise ValueError(
                f"KittiMetric needs the calibration of a KittiDataset, and {name_of(sample)} has "
                "none; BoxAPMetric does without"
            )
        if "objects" not in meta and self.result_dir is None:
            raise ValueError(f"{name_of(sample)} has no labels; set result_dir to save results")
        boxes, labels, scores = self._detections(sample, prediction)
        kept = ((boxes[:, :3] > SCORED_FROM) & (boxes[:, :3] < SCORED_TO)).all(1)
        results = meta["camera"].to_objects(boxes[kept], self._types[labels[kept]], scores[kept])
        if self.result_dir is not None:
            write_results(self.result_dir / f"{sample['id']}.txt", results)
        return meta.get("objects"), results

    def _score(self, results: list) -> tuple[Scores, Table]:
        labels, detections = zip(*results, strict=True)
        if None in labels:
            return {}, []
        report = kitti_ap(labels, detections)
        scored = {n: t for n, t in zip(self.classes, self._types, strict=True) if t in MIN_OVERLAP}
        columns = [(ap, level) for ap in ("AP40", "AP11") for level in DIFFICULTIES]
        scores: Scores = {}
        table: Table = [["", *(f"{ap} {level}" for ap, level in columns)]]
        for kind in ("3d", "bev", "2d"):
            rows = {n: report["AP40"][kind][t] + report["AP11"][kind][t] for n, t in scored.items()}
            rows["mean"] = np.mean(list(rows.values()), 0).tolist()
            for name, row in rows.items():
                table.append([f"{kind.upper():3} {name}", *row])
                for (ap, level), value in zip(columns, row, strict=True):
                    scores[f"{name}/{kind}_{ap}_{level}"] = value
        return scores, table
