"""Measures the memory and the processor time of `mmsparse predict` on ever larger LAS tiles.

The tiles are generated, with their points in no order, and deleted afterwards. A hundred million
points need about 12 GB of disk.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import laspy
import numpy as np

from mmsparse.checkpoints.files import save_checkpoint
from mmsparse.config.schema import build_section

CLASSES = {"ground": 2, "vegetation": 5, "building": 6}
# The least model that has a terrain, so that what is measured is the work around the network.
MODEL = dict(
    type="VoxelSegmentor",
    classes=list(CLASSES),
    voxel_size=[4, 4, 4],
    in_channels=4,
    aligned=True,
    backbone=dict(
        type="MinkUNet",
        stem_channels=8,
        encoder_channels=[8],
        encoder_blocks=[1],
        decoder_channels=[8],
        decoder_blocks=[1],
    ),
)
DATASET = dict(
    type="FolderDataset",
    data_root="unused",
    split="train",
    task="segmentation",
    classes=list(CLASSES),
    label_values=CLASSES,
    label_field="classification",
    fields={"intensity": 2000},
    block_size=10.0,
    block_overlap=1.0,
    unit=1.0,
    terrain=True,
)


def write_tile(path: Path, count: int, density: float) -> None:
    """A square of hills, with houses and trees. Every part of the file covers all of it."""
    rng, side = np.random.default_rng(0), (count / density) ** 0.5
    header = laspy.LasHeader(point_format=1)
    header.offsets = corner = np.array([770_000.0, 6_277_000.0, 0.0])
    with laspy.open(path, "w", header=header) as file:
        for done in range(0, count, 1_000_000):
            size = min(1_000_000, count - done)
            x, y = rng.uniform(0, side, (2, size))
            on_roof, in_tree = (x % 60 < 15) & (y % 50 < 12), rng.random(size) < 0.3
            above = np.where(on_roof, 7, in_tree * rng.uniform(0, 15, size))
            points = laspy.ScaleAwarePointRecord.zeros(size, header=header)
            points.x, points.y = x + corner[0], y + corner[1]
            points.z = 20 * np.sin(x / 200) * np.cos(y / 300) + above
            points.intensity = rng.integers(100, 2000, size)
            points.return_number = points.number_of_returns = 1 + in_tree
            file.write_points(points)


def measure(checkpoint: Path, tile: Path, device: str) -> tuple[float, float]:
    """The command's seconds of processor time on one thread, and its most memory in GB."""
    command = [sys.executable, "-m", "mmsparse", "predict", str(checkpoint), str(tile)]
    command += ["--out", str(tile.with_name("out")), "--device", device, "--height-above-ground"]
    process = subprocess.Popen(
        command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=sys.stderr
    )
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise SystemExit("predict failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.large_tiles", description=__doc__)
    add = parser.add_argument
    add("--millions", type=float, nargs="+", default=[25, 100], help="of points in each tile")
    add("--density", type=float, default=25, help="points a square metre (default: 25)")
    add("--checkpoint", type=Path, help="by default, the least model, untrained")
    add("--device", default="cpu")
    add("--folder", type=Path, default=Path(), help="for the files (default: the current one)")
    args = parser.parse_args()
    print("| Million points | Processor seconds | Microseconds a point | Most memory, GB |")
    print("|---|---|---|---|", flush=True)
    for millions in args.millions:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            least, tile = Path(folder, "least.pth"), Path(folder, "tile.las")
            config = dict(model=MODEL, train_dataset=DATASET)
            weights = build_section("model", MODEL).state_dict()
            save_checkpoint(least, {"config": config, "state_dict": weights})
            write_tile(tile, round(millions * 1e6), args.density)
            seconds, memory = measure(args.checkpoint or least, tile, args.device)
        print(
            f"| {millions:g} | {seconds:.0f} | {seconds / millions:.2f} | {memory:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
