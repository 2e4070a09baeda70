"""Datasets and the transforms of their pipelines. Importing this registers them."""

from mmsparse.datasets import transforms
from mmsparse.datasets.base import LidarDataset
from mmsparse.datasets.folder import FolderDataset
from mmsparse.datasets.kitti import KittiDataset
from mmsparse.datasets.nuscenes import NuScenesDataset
from mmsparse.datasets.pipeline import Transform
from mmsparse.datasets.s3dis import S3DISDataset
from mmsparse.datasets.semantickitti import SemanticKittiDataset
from mmsparse.datasets.simulated import SimulatedDataset, simulate_drive, simulate_scene
from mmsparse.datasets.sweeps import join_sweeps

__all__ = [
    "FolderDataset",
    "KittiDataset",
    "LidarDataset",
    "NuScenesDataset",
    "S3DISDataset",
    "SemanticKittiDataset",
    "SimulatedDataset",
    "Transform",
    "join_sweeps",
    "simulate_drive",
    "simulate_scene",
    "transforms",
]
