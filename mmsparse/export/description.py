"""What a file says about itself. docs/deployment.md describes the format."""

from typing import Any

from mmsparse import __version__
from mmsparse.datasets.encoding import Encoding
from mmsparse.export.scaling import inner_divisors
from mmsparse.export.steps import steps
from mmsparse.inference import Predictor

KEY = "mmsparse.json"  # among a .pt2 file's extra files, or an ONNX model's metadata
FORMAT, VERSION = "mmsparse.export", 1


def describe(predictor: Predictor) -> dict[str, Any]:
    encoding, model = predictor.encoding, predictor.module
    about: dict[str, Any] = {"format": FORMAT, "version": VERSION, "mmsparse_version": __version__}
    about |= {"task": predictor.task, "classes": list(predictor.classes)}
    if predictor.task == "segmentation":
        about["values"] = list(encoding.values or range(len(predictor.classes)))
    pairs = zip(encoding.fields.items(), inner_divisors(predictor), strict=True)
    divisors = {name: 1 if divisor == inner else divisor for (name, divisor), inner in pairs}
    blocks = getattr(model, "blocks", None)
    return about | {
        "columns": _columns(encoding, model.in_channels),
        "divisors": divisors,
        "typical_tops": _typical_tops(predictor),
        "origin": _origin(encoding),
        "block_size": encoding.block_size or (blocks and min(blocks.size)),
        "steps": list(steps(model, encoding, divisors)),
    }


def _typical_tops(predictor: Predictor) -> dict[str, float]:
    """The 99th percentiles in training of the fields whose scale matters, as a file takes them."""
    fields, tops = predictor.encoding.fields, predictor.spread.tops if predictor.spread else ()
    return {
        name: float(f"{typical * divisor:.3g}")
        for (name, divisor), (_, typical, _) in zip(fields.items(), tops, strict=False)
        if not isinstance(divisor, str)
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
