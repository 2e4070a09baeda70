"""Datasets and the transforms of their pipelines. Importing this registers them."""

from mmsparse.datasets import transforms
from mmsparse.datasets.kitti import KittiDataset
from mmsparse.datasets.semantickitti import SemanticKittiDataset
from mmsparse.datasets.simulated import SimulatedDataset, simulate_scene

__all__ = [
    "KittiDataset",
    "SemanticKittiDataset",
    "SimulatedDataset",
    "simulate_scene",
    "transforms",
]
