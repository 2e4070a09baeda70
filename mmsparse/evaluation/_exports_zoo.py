from mmsparse.evaluation.nuscenes import NuScenesMetric

__all__ = ["NuScenesMetric"]
