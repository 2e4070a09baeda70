"""LiDAR scans of made-up streets, for demos, tests and benchmarks."""

from mmsparse.datasets.simulated.dataset import SimulatedDataset, simulate_scene

__all__ = ["SimulatedDataset", "simulate_scene"]
