"""The steps that a dataset's pipeline can name."""

from mmsparse.datasets.transforms.mixing import LaserMix, Mix3D, PolarMix
from mmsparse.datasets.transforms.objects import JitterObjects, PasteObjects
from mmsparse.datasets.transforms.points import DropColor, JitterPoints, RandomBlock
from mmsparse.datasets.transforms.scene import (
    FilterRange,
    RandomChoice,
    RandomFlip,
    RandomRotate,
    RandomScale,
    RandomShift,
    ShufflePoints,
)
from mmsparse.datasets.transforms.surveys import (
    BlurFields,
    RandomGables,
    RandomStretch,
    RandomThin,
    RandomTilt,
    RandomWaves,
)

__all__ = [
    "BlurFields",
    "DropColor",
    "FilterRange",
    "JitterObjects",
    "JitterPoints",
    "LaserMix",
    "Mix3D",
    "PasteObjects",
    "PolarMix",
    "RandomBlock",
    "RandomChoice",
    "RandomFlip",
    "RandomGables",
    "RandomRotate",
    "RandomScale",
    "RandomShift",
    "RandomStretch",
    "RandomThin",
    "RandomTilt",
    "RandomWaves",
    "ShufflePoints",
]
