"""The scans that benchmarks run on, and the voxel grids that they are put into."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from mmsparse.datasets import simulate_scene
from mmsparse.io import read_scan
from mmsparse.ops import unique_coords

# In a folder with the two public datasets, these are the scans of the published figures.
_FRONT_SCAN = "kitti/training/velodyne_reduced/000008.bin"
_FULL_SCAN = "semantickitti/sequences/08/velodyne/000000.bin"


class Grid(NamedTuple):
    view: str  # "front", a camera's view, or "full"
    voxel: tuple[float, float, float]
    low: tuple[float, float, float]
    high: tuple[float, float, float]
    extra_height: int = 0


class Batch(NamedTuple):
    coords: torch.Tensor  # (N, 4) int32: batch, z, y, x, in scan order
    shape: list[int]
    size: int


def cubic_grid(edge: float) -> Grid:
    return Grid("full", (edge, edge, edge), (-76.8, -76.8, -3.2), (76.8, 76.8, 6.4))


class Scans:
    """One full turn of a 64-beam LiDAR and one front view: simulated, or from `folder`."""

    def __init__(self, folder: Path | None) -> None:
        if folder is None:
            full = simulate_scene(0)["points"]
        elif (folder / _FULL_SCAN).exists():
            full = read_scan(folder / _FULL_SCAN)
        elif first := min(folder.rglob("*.bin"), default=None):
            full = read_scan(first)
        else:
            raise FileNotFoundError(f"{folder} holds no KITTI-style .bin scan")
        front = full[np.abs(np.arctan2(full[:, 1], full[:, 0])) < np.radians(33)]
        if folder is not None and (folder / _FRONT_SCAN).exists():
            front = read_scan(folder / _FRONT_SCAN)
        self.points = {"full": full, "front": front}

    def batch(self, grid: Grid, size: int, seed: int, device: str) -> Batch:
        """`size` copies of a scan, each turned by a random angle."""
        x, y, z = self.points[grid.view][:, :3].astype(np.float64).T
        extent = np.round(np.subtract(grid.high, grid.low) / grid.voxel).astype(int)
        samples = []
        for sample, angle in enumerate(np.random.default_rng(seed).uniform(-0.3, 0.3, size)):
            turned = (x + 1j * y) * np.exp(1j * angle)
            cells = np.floor((np.c_[turned.real, turned.imag, z] - grid.low) / grid.voxel)
            cells = cells[((cells >= 0) & (cells < extent)).all(1)]
            samples.append(np.insert(cells[:, ::-1], 0, sample, axis=1))
        coords = unique_coords(torch.from_numpy(np.concatenate(samples)).int().to(device))[0]
        width, depth, height = extent.tolist()
        return Batch(coords, [height + grid.extra_height, depth, width], size)
