"""The scores of docs/airborne.md: the config that `init` writes, on other tiles and another survey.

python -m benchmarks.airborne IGN_FOLDER AHN3_FOLDER [--checkpoint FILE]

It trains on the tiles of IGN_FOLDER but its easternmost column, unless it is given a checkpoint.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse import load_model
from mmsparse.__main__ import main as command
from mmsparse.inference import Predictor
from mmsparse.io import PointCloud, read_points
from mmsparse.utils.tables import Table, format_table

CLASSES = (1, 2, 3, 4, 5, 6)
OTHER, GROUND, BUILDING = 1, 2, 6


def joined(paths: list[Path]) -> PointCloud:
    """Neighbouring tiles as one cloud, which is how `mmsparse predict` labels them."""
    clouds = [read_points(path) for path in paths]
    names = set.intersection(*(set(cloud.fields) for cloud in clouds))
    fields = {name: np.concatenate([cloud.fields[name] for cloud in clouds]) for name in names}
    xyz = np.concatenate([cloud.xyz for cloud in clouds])
    return PointCloud(xyz, fields, np.ones(len(xyz), bool), clouds[0].units)


def trained(paths: list[Path], folder: Path) -> Path:
    (folder / "tiles").mkdir()
    for path in paths:
        (folder / "tiles" / path.name).symlink_to(path.resolve())
    config, start = str(folder / "tiles.py"), time.perf_counter()
    train = ["train", config, "--work-dir", str(folder / "run"), "--cfg-options", "device=cpu"]
    if command(["init", str(folder / "tiles"), "-o", config]) or command(train):
        raise SystemExit(1)
    print(f"init and train took {time.perf_counter() - start:.0f} s")
    return folder / "run/latest.pth"


def ious(model: Predictor, cloud: PointCloud, merge: bool = False) -> dict[int, float]:
    """In percent, over the points of `CLASSES`. `merge` leaves ground, building and other."""
    pair = np.stack([cloud.fields["classification"], np.asarray(model.predict(cloud).values)])
    pair = pair[:, np.isin(pair[0], CLASSES)]
    if merge:
        pair = np.where(np.isin(pair, (GROUND, BUILDING)), pair, OTHER)
    return {
        value: 100 * (pair == value).all(0).sum() / (pair == value).any(0).sum()
        for value in np.unique(pair[0]).tolist()
    }


def report(model: Predictor, east: PointCloud, delft: PointCloud) -> None:
    tilted = east.xyz.copy()
    tilted[:, 2] += 0.3 * (tilted[:, 1] - tilted[:, 1].min())
    trials = {
        "eastern tiles": ious(model, east),
        "those tilted": ious(model, replace(east, xyz=tilted)),
        "Delft": ious(model, delft, merge=True),
    }
    table: Table = [["IoU of class", *map(str, CLASSES), "mean"]]
    for name, scores in trials.items():
        table.append([name, *map(scores.get, CLASSES), float(np.mean(list(scores.values())))])
    print(format_table(table))

    # Whole coarsest voxels move the blocks alone. Any other distance moves the voxels too.
    module: Any = model.module
    labels, coarsest = model.predict(east).labels, module.voxel_size[0] * module.stride
    for what, distance in (("blocks", 5 * coarsest), ("blocks and voxels", 17.3)):
        moved = replace(east, xyz=east.xyz + np.array([distance, distance, 0]))
        changed = (model.predict(moved).labels != labels).mean()
        print(f"Moving the {what} by {distance:g} changes {changed:.2%} of the labels")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ign", type=Path)
    parser.add_argument("ahn3", type=Path)
    parser.add_argument("--checkpoint", type=Path)
    args = parser.parse_args()
    middles = {path: read_points(path).xyz[:, 0].mean() for path in sorted(args.ign.glob("*.laz"))}
    east = [path for path, x in middles.items() if x > max(middles.values()) - 25]
    with tempfile.TemporaryDirectory() as folder:
        west = [path for path in middles if path not in east]
        model = load_model(args.checkpoint or trained(west, Path(folder)))
    report(model, joined(east), joined(sorted(args.ahn3.glob("*.laz"))))


if __name__ == "__main__":
    main()
