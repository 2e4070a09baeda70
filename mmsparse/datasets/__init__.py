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

# isort: off
from ._exports_pointmodels import *  # noqa: F403
from ._exports_pointmodels import __all__ as _pointmodels
from ._exports_zoo import *  # noqa: F403
from ._exports_zoo import __all__ as _zoo
from ._exports_owndata import *  # noqa: F403
from ._exports_owndata import __all__ as _owndata

__all__ += _pointmodels + _zoo + _owndata
