"""Amends the Python functions of mmcv and mmdetection3d that ask for CUDA whatever they get."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import ops


class _StayOnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.cuda else func(*args, **(kwargs or {}))


def _where_the_points_are(voxelize: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(voxelize)
    def amended(self: Any, points: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        if any(cloud.is_cuda for cloud in points):
            return voxelize(self, points, *args, **kwargs)
        with _StayOnTheCpu():
            return voxelize(self, points, *args, **kwargs)

    return amended


def amend(module: ModuleType) -> None:
    """For one of their modules that has just been run."""
    for name in ("furthest_point_sample", "knn", "points_in_boxes_part", "points_in_boxes_all"):
        if hasattr(module, name):
            setattr(module, name, getattr(ops, name))
    if preprocessor := getattr(module, "Det3DDataPreprocessor", None):
        preprocessor.voxelize = _where_the_points_are(preprocessor.voxelize)
