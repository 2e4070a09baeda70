"""What a file says about itself. docs/deployment.md describes the format."""

from typing import Any

from mmsparse import __version__
from mmsparse.datasets.encoding import LOCAL, PER_CLOUD, Encoding
from mmsparse.datasets.terrain import NEARBY
from mmsparse.inference import Predictor

KEY = "mmsparse.json"  # among a .pt2 file's extra files, or an ONNX model's metadata
FORMAT, VERSION = "mmsparse.export", 1


def describe(predictor: Predictor) -> dict[str, Any]:
    encoding, width = predictor.encoding, predictor.module.in_channels
    about: dict[str, Any] = {"format": FORMAT, "version": VERSION, "mmsparse_version": __version__}
    about |= {"task": predictor.task, "classes": list(predictor.classes)}
    if predictor.task == "segmentation":
        about["values"] = list(encoding.values or range(len(predictor.classes)))
    return about | {
        "columns": _columns(encoding, width),
        "divisors": dict(encoding.fields),
        "origin": _origin(encoding),
        "block_size": encoding.block_size,
        "steps": _steps(encoding, predictor.task),
    }


def _columns(encoding: Encoding, width: int) -> list[str]:
    names = ["x", "y", "z", *encoding.fields, *["zero"] * encoding.zeros]
    shares = ["x_share", "y_share", "z_share"] * encoding.room
    names += [f"column_{index}" for index in range(len(names), width)]
    return names[: width - len(shares)] + shares


def _origin(encoding: Encoding) -> str:
    if encoding.block_size is not None:
        return "block"
    return "corner" if encoding.room else "floor" if encoding.recentre else "sensor"


def _scaling(name: str, divisor: float | str) -> str:
    if divisor == PER_CLOUD:
        return (
            f"Divide {name} by the 99th percentile of its absolute values, and clip it to [-2, 2]."
        )
    if divisor == LOCAL:
        return (
            f"Replace {name} by sigmoid((asinh({name}) - m) / (s + 0.001)), where m and s are the "
            f"mean and deviation of asinh({name}) over the lowest point of each square metre "
            f"within {NEARBY} m in x and y."
        )
    return f"Divide {name} by {divisor}."


def _steps(encoding: Encoding, task: str) -> list[str]:
    """In words, what `predict` does to a cloud that the file leaves to its caller."""
    steps = [_scaling(name, divisor) for name, divisor in encoding.fields.items() if divisor != 1]
    if encoding.unit:
        steps += [f"Convert x, y and z to units of {encoding.unit} m."]
    if encoding.terrain:
        steps += ["Replace z by its height above the ground."]
    if (origin := _origin(encoding)) == "block" and encoding.block_overlap:
        steps += [
            f"Cut the cloud into columns at least {encoding.block_size} wide, and give each in "
            f"turn, with the points within {encoding.block_overlap} of it.",
            "Subtract the middle of the column from x and y"
            + ("." if encoding.terrain else ", and its 2nd percentile from z."),
        ]
    elif origin == "block":
        floor = "its 2nd percentile"
        if task == "segmentation":
            floor = "the lowest 2nd percentile among it and its eight neighbours"
        steps += [
            f"Cut the cloud into columns at most {encoding.block_size} wide, and give each in "
            "turn, with the points around it.",
            f"Subtract the middle of the column from x and y, and {floor} from z.",
        ]
    elif origin == "floor":
        steps += [
            "Subtract the mean of their 1st and 99th percentiles from x and y, and its 2nd "
            "percentile from z."
        ]
        if task == "detection":
            steps += ["Give what then lies outside the model's range in further tiles, likewise."]
    elif origin == "corner":
        steps += [
            "Subtract their lowest values from x, y and z.",
            "Then x_share, y_share and z_share are x, y and z over their highest values.",
        ]
    if encoding.skip_pits and origin in ("block", "floor"):
        steps += ["Take that percentile of z without the points in pits and ditches."]
    return steps
