"""Scores the tracker on KITTI's true tracks: python -m benchmarks.tracking --help"""

import argparse
import csv
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.datasets import KittiDataset
from mmsparse.evaluation import evaluate_tracks
from mmsparse.evaluation.tracking import iou_table
from mmsparse.inference import load_model
from mmsparse.inference.box_results import MIN_SCORE
from mmsparse.io import Boxes, read_kitti_tracks
from mmsparse.io.camera import Camera
from mmsparse.io.kitti import KittiObjects
from mmsparse.io.kitti_tracks import read_tracked_objects
from mmsparse.tracking import Tracker
from mmsparse.utils.assignment import best_pairs
from mmsparse.utils.tables import Table, format_table

from .ab3dmot import AB3DMOT, SETTINGS
from .spoiled_labels import RULES, spoil

TRACKERS: dict[str, Callable[[], Any]] = {"mmsparse": Tracker, "AB3DMOT": AB3DMOT}
SEQUENCES = ["0001", "0006", "0008", "0010", "0012", "0013", "0014", "0015", "0016", "0018", "0019"]
# The scans of this drive are those of this sequence, with the same frame numbers.
DRIVE, SEQUENCE = "2011_09_26_drive_0009_sync", "0001"


def track(make: Callable[[], Any], frames: Sequence[Boxes]) -> list[Boxes]:
    tracker = make()
    return [tracker.update(boxes) for boxes in frames]


def above(boxes: Boxes, threshold: float) -> Boxes:
    assert boxes.scores is not None
    return boxes[boxes.scores >= threshold]


def with_mean_scores(tracks: Sequence[Boxes]) -> list[Boxes]:
    """Each box gets its whole track's mean score, as in AB3DMOT's evaluation."""
    ids = np.concatenate([np.asarray(boxes.ids) for boxes in tracks])
    scores = np.concatenate([np.asarray(boxes.scores) for boxes in tracks])
    means = np.bincount(ids, scores) / np.bincount(ids).clip(1)
    return [replace(boxes, scores=means[boxes.ids]) for boxes in tracks]


def on_spoiled_labels(folder: Path, seed: int) -> Iterator[list[Any]]:
    labels = []
    for name in SEQUENCES:
        frames = read_kitti_tracks(folder / f"label_02/{name}.txt", folder / f"calib/{name}.txt")
        labels.append([boxes[np.isin(boxes.names, list(SETTINGS))] for boxes in frames])
    yield ["Rule", "Tracker", *(f"{name} HOTA" for name in SETTINGS), "Car MOTA", "switches", "fps"]
    for rule_name, rule in RULES.items():
        rng = np.random.default_rng(seed)
        found = [spoil(frames, rule, rng) for frames in labels]
        runs = [(name, make, found) for name, make in TRACKERS.items()]
        if rule.margin:  # the peer is given the threshold between true and false scores as well
            cut = [[above(boxes, rule.margin / 2) for boxes in frames] for frames in found]
            runs.append(("AB3DMOT, cut", AB3DMOT, cut))
        for name, make, inputs in runs:
            start = time.process_time()
            tracks = [track(make, frames) for frames in inputs]
            rate = sum(map(len, inputs)) / (time.process_time() - start)
            scores = evaluate_tracks(zip(labels, tracks, strict=True))
            hotas, car = [scores[kind]["HOTA"] for kind in SETTINGS], scores["Car"]
            yield [rule_name, name, *hotas, car["MOTA"], str(car["switches"]), f"{rate:.0f}"]


def as_kitti_counts(
    camera: Camera, objects: KittiObjects, ids: np.ndarray, found: Boxes
) -> tuple[Boxes, Boxes]:
    """A frame's true and found cars, without those that KITTI ignores."""
    regions = objects.image_boxes[objects.types == "DontCare"]
    vehicles = np.isin(objects.types, ["Car", "Van"])
    objects = objects[vehicles]
    true = Boxes(camera.to_boxes(objects), objects.types.tolist(), ids=ids[vehicles])
    counted = (objects.types == "Car") & (objects.occlusion <= 2) & (objects.truncation <= 0)

    # In place of scores, the rows tell which boxes show in the image.
    shown = camera.to_objects(found.boxes, np.array(found.names, str), np.arange(len(found)))
    found, pixels = found[shown.scores.astype(int)], shown.image_boxes
    low = np.maximum(pixels[:, None, :2], regions[:, :2])
    high = np.minimum(pixels[:, None, 2:], regions[:, 2:])
    sizes = pixels[:, 2:] - pixels[:, :2]
    in_region = ((high - low).clip(0).prod(2) > sizes.prod(1)[:, None] / 2).any(1)
    kept = (sizes[:, 1] > 25) & ~in_region
    overlaps = iou_table(true.boxes, found.boxes)
    rows, columns = best_pairs(overlaps * (overlaps >= 0.25))
    kept[columns] = counted[rows]
    return true[counted], found[kept]


def on_scans(folder: Path, kitti: Path, checkpoint: Path) -> Iterator[list[Any]]:
    with open(kitti / "frames.tsv") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["drive"] == DRIVE]
    names = {int(row["drive_frame"]): row["frame"] for row in rows}
    numbers = range(min(names), max(names) + 1)
    dataset, model = KittiDataset(kitti, "val", ["Car"]), load_model(checkpoint)
    samples = [dataset.load(dataset.ids.index(names[number])) for number in numbers]
    found = [model.predict(sample["points"]).to_boxes() for sample in samples]
    found = [boxes[np.array(boxes.names, str) == "Car"] for boxes in found]
    camera = samples[0]["meta"]["camera"]
    labels = read_tracked_objects(folder / f"label_02/{SEQUENCE}.txt")

    def score(tracks: list[Boxes], threshold: float) -> dict[str, float]:
        frames = [
            as_kitti_counts(camera, *labels[number], above(boxes, threshold))
            for number, boxes in zip(numbers, tracks, strict=True)
        ]
        true, kept = zip(*frames, strict=True)
        return {"threshold": threshold} | evaluate_tracks([(true, kept)])["Car"]

    columns = ["threshold", "MOTA", "HOTA", "switches", "missed", "false"]
    yield [f"{len(numbers)} scans", *columns]
    results = {}
    for name, make in TRACKERS.items():
        tracks = track(make, found)
        for kind, scored in (("boxes", tracks), ("whole tracks", with_mean_scores(tracks))):
            candidates = (score(scored, step / 20) for step in range(20))
            results[f"{name}, {kind}"] = max(candidates, key=lambda result: result["MOTA"])
    results["predict --track"] = score(track(Tracker, found), MIN_SCORE)
    for name, result in results.items():
        values = [result[column] for column in columns]
        yield [name, *(value if isinstance(value, float) else str(value) for value in values)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "labels", type=Path, help="KITTI's tracking folder, with label_02 and calib"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the rules that spoil the labels")
    parser.add_argument(
        "--scans",
        nargs=2,
        type=Path,
        metavar=("KITTI", "CHECKPOINT"),
        help="track a detector's boxes instead. KITTI is the object benchmark's folder, with a "
        "frames.tsv whose columns frame, drive and drive_frame say where each scan comes from",
    )
    args = parser.parse_args()
    table: Table = list(
        on_scans(args.labels, *args.scans)
        if args.scans
        else on_spoiled_labels(args.labels, args.seed)
    )
    print(format_table(table))


if __name__ == "__main__":
    main()
