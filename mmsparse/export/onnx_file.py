"""The bytes of an ONNX file, and how they are run."""

import contextlib
import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from mmsparse.export.check import TRACED_POINTS, Run, made_up_cloud
from mmsparse.export.description import KEY
from mmsparse.export.programs import Boxes, PillarCandidates, trimmed
from mmsparse.export.scaling import Divisors
from mmsparse.models import Candidates, Suppression, VoxelDetector, suppress

OPSET = 18


def check_supported(model: Any) -> None:
    if not isinstance(model, VoxelDetector) or model.middle_encoder.takes != "pillars":
        raise ValueError(
            "this model cannot be exported to ONNX, which has no sparse convolution: only pillar "
            "detectors, such as PointPillars, can. Write a .pt2 file instead"
        )
    if model.roi_head is not None:
        raise ValueError(
            "a second stage (model.roi_head) cannot be exported to ONNX, which has no rotated NMS "
            "for its proposals. Write a .pt2 file instead"
        )
    for name in ("onnx", "onnxscript", "onnxruntime"):
        try:
            import_module(name)
        except ImportError as error:
            raise ImportError(
                f"writing ONNX needs {name} ({error}): pip install 'mmsparse[onnx]'"
            ) from error


def _stable_sort(self: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """Of a vector. By the standard, TopK puts equal values in the order of their indices."""
    from onnxscript import opset18 as op

    return op.TopK(self, op.Shape(self), largest=int(descending))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of torchvision's absence and of torch's own deprecations."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        logger.setLevel(level)


def serialise(model: Any, about: Mapping[str, Any], divisors: Divisors = ()) -> bytes:
    import onnx

    head = model.bbox_head
    traced = PillarCandidates(model, divisors).traced(made_up_cloud(model, TRACED_POINTS))
    names = list(Candidates._fields[: len(traced.graph_signature.user_outputs)])
    with _quiet():
        converted: Any = torch.onnx.export(
            traced,
            dynamo=True,
            output_names=names,
            opset_version=OPSET,
            custom_translation_table={torch.ops.aten.sort.stable: _stable_sort},
            verbose=False,
        )
    converted.rename_axes({converted.model.graph.inputs[0].shape[0].value: "P"})
    proto = converted.model_proto
    if others := {node.op_type for node in proto.graph.node if node.domain}:
        raise ValueError(f"this model cannot be exported to ONNX, which lacks {sorted(others)}")
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # where in torch each came from
    rest = {"score_threshold": head.score_threshold, "nms": head.suppression()._asdict()}
    proto.metadata_props.add(key=KEY, value=json.dumps({**about, **rest}))
    onnx.checker.check_model(proto)
    return proto.SerializeToString()


def runner(contents: bytes) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(contents, options, ["CPUExecutionProvider"])
    rule = Suppression(**json.loads(session.get_modelmeta().custom_metadata_map[KEY])["nms"])
    groups = torch.tensor(rule.groups)

    def run(points: Tensor) -> Boxes:
        arrays = session.run(None, {"points": points.numpy()})
        # Every group gets all candidates, and the others' with a score of 0.
        each = torch.arange(max(rule.groups) + 1)[:, None]
        found = Candidates(*(torch.from_numpy(a).expand(1, len(each), *a.shape) for a in arrays))
        found = found._replace(scores=found.scores * (groups[found.labels] == each))
        return trimmed(suppress(found, rule, 0))

    return run
