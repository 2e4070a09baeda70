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
