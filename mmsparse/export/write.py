"""Traces a model, checks the result and only then writes it."""

from pathlib import Path
from typing import Any

import torch

from mmsparse.export import onnx_file, pt2_file
from mmsparse.export.check import FLOAT16_NOISE, check
from mmsparse.export.description import describe
from mmsparse.export.programs import check_exportable
from mmsparse.export.scaling import inner_divisors
from mmsparse.inference import Predictor
from mmsparse.utils.files import atomic_write


def write(predictor: Predictor, path: Path, float16: bool = False) -> dict[str, Any]:
    """Gives the file's description. Only ONNX can be written in `float16`."""
    model, about, divisors = predictor.module, describe(predictor), inner_divisors(predictor)
    kind: Any = onnx_file if path.suffix.lower() == ".onnx" else pt2_file
    check_exportable(model)
    if kind is onnx_file:
        onnx_file.check_supported(model)
        about |= onnx_file.left_to_the_caller(model)
    try:
        contents = kind.serialise(model, about, divisors)
        run = kind.runner(contents)
    except (RuntimeError, TypeError, AttributeError, AssertionError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = next(iter(str(cause).splitlines()), type(cause).__name__)
        raise ValueError(
            f"this model cannot be exported with torch {torch.__version__}: {reason} (--debug "
            "shows where)"
        ) from error
    check(model, run, divisors)
    if float16:
        contents = kind.in_float16(contents)
        check(model, kind.runner(contents), divisors, FLOAT16_NOISE)
    with atomic_write(path) as file:
        file.write(contents)
    return about
