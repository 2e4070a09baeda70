from mmsparse.datasets.nuscenes import NuScenesDataset

__all__ = ["NuScenesDataset"]
