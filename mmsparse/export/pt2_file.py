"""The bytes of a `torch.export` file, and how they are run."""

import io
import json
from collections.abc import Mapping
from typing import Any

import torch

from mmsparse.export.check import TRACED_POINTS, Run, made_up_cloud
from mmsparse.export.description import KEY
from mmsparse.export.programs import Detection, Segmentation
from mmsparse.export.scaling import Divisors
from mmsparse.models import VoxelDetector


def serialise(model: Any, about: Mapping[str, Any], divisors: Divisors = ()) -> bytes:
    program = (Detection if isinstance(model, VoxelDetector) else Segmentation)(model, divisors)
    traced, file = program.traced(made_up_cloud(model, TRACED_POINTS)), io.BytesIO()
    torch.export.save(traced, file, extra_files={KEY: json.dumps(about)})
    return file.getvalue()


def runner(contents: bytes) -> Run:
    program: Any = torch.export.load(io.BytesIO(contents)).module()
    if hasattr(program, "score_threshold"):
        program.score_threshold.zero_()
    return program
