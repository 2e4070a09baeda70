"""`mmcv._ext`. Callers allocate the outputs, and their sizes, given as keywords, are not needed."""

import torch

from ..extensions import lacking
from .boxes import *  # noqa: F403
from .losses import *  # noqa: F403
from .points import *  # noqa: F403
from .spconv import *  # noqa: F403
from .voxels import *  # noqa: F403

__getattr__ = lacking("mmcv._ext")


def get_compiler_version() -> str:
    return "none (mmsparse)"


def get_compiling_cuda_version() -> str:
    return torch.version.cuda or "not available"
