"""LiDAR scans of made-up streets, for demos, tests and benchmarks."""

from mmsparse.datasets.simulated.dataset import SimulatedDataset, simulate_scene
from mmsparse.datasets.simulated.drive import simulate_drive

__all__ = ["SimulatedDataset", "simulate_drive", "simulate_scene"]
