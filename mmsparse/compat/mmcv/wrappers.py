"""Ours, in place of those of mmcv's Python functions that ask for CUDA."""

from types import ModuleType

from ... import ops


def replace_cuda_wrappers(module: ModuleType) -> None:
    """For a module of `mmcv.ops` that has just been run."""
    for name in ("furthest_point_sample", "knn", "points_in_boxes_part", "points_in_boxes_all"):
        if hasattr(module, name):
            setattr(module, name, getattr(ops, name))
