"""The steps that a dataset's pipeline can name."""

from mmsparse.datasets.transforms.mixing import LaserMix, PolarMix
from mmsparse.datasets.transforms.objects import JitterObjects, PasteObjects
from mmsparse.datasets.transforms.scene import (
    FilterRange,
    RandomChoice,
    RandomFlip,
    RandomRotate,
    RandomScale,
    ShufflePoints,
)

__all__ = [
    "FilterRange",
    "JitterObjects",
    "LaserMix",
    "PasteObjects",
    "PolarMix",
    "RandomChoice",
    "RandomFlip",
    "RandomRotate",
    "RandomScale",
    "ShufflePoints",
]

# isort: off
from ._exports_pointmodels import *  # noqa: F403
from ._exports_pointmodels import __all__ as _pointmodels
from ._exports_zoo import *  # noqa: F403
from ._exports_zoo import __all__ as _zoo
from ._exports_owndata import *  # noqa: F403
from ._exports_owndata import __all__ as _owndata

__all__ += _pointmodels + _zoo + _owndata
