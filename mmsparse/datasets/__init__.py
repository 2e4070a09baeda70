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
from ._exports_pointmodels import *  # noqa: E402, F403
from ._exports_pointmodels import __all__ as _pointmodels  # noqa: E402
from ._exports_zoo import *  # noqa: E402, F403
from ._exports_zoo import __all__ as _zoo  # noqa: E402
from ._exports_owndata import *  # noqa: E402, F403
from ._exports_owndata import __all__ as _owndata  # noqa: E402

__all__ += _pointmodels + _zoo + _owndata
