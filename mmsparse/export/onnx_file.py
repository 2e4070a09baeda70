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
from mmsparse.export.library import ort_library
from mmsparse.export.programs import (
    Boxes,
    GroupedCandidates,
    PillarCandidates,
    Program,
    Segmentation,
    trimmed,
)
from mmsparse.export.scaling import Divisors
from mmsparse.models import Candidates, Suppression, VoxelDetector, suppress

OPSET = 18


def is_standard(model: Any) -> bool:
    """Whether its file does without our domain."""
    if not isinstance(model, VoxelDetector):
        return False
    return model.middle_encoder.takes == "pillars" and model.bbox_head.takes == "map"


def check_supported(model: Any) -> None:
    if getattr(model, "roi_head", None) is not None:
        raise ValueError(
            "a second stage (model.roi_head) cannot be exported to ONNX. Write a .pt2 file instead"
        )
    if not isinstance(model, VoxelDetector) and hasattr(model.backbone, "prepare"):
        raise ValueError(
            f"a segmentor with a {type(model.backbone).__name__} cannot be exported to ONNX: only "
            "sparse convolutional backbones, such as MinkUNet, can. Write a .pt2 file instead"
        )
    for name in ("onnx", "onnxscript", "onnxruntime"):
        try:
            import_module(name)
        except ImportError as error:
            raise ImportError(
                f"writing ONNX needs {name} ({error}): pip install 'mmsparse[onnx]'"
            ) from error
    if not is_standard(model):
        ort_library()  # the file is checked with it


def left_to_the_caller(model: Any) -> dict[str, Any]:
    """The keys of the description that only a standard file has."""
    if not is_standard(model):
        return {}
    head = model.bbox_head
    return {"score_threshold": head.score_threshold, "nms": head.suppression()._asdict()}


def _stable_sort(self: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """Of a vector. By the standard, TopK puts equal values in the order of their indices."""
    from onnxscript import opset18 as op

    return op.TopK(self, op.Shape(self), largest=int(descending))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of torchvision's absence, and of its own doings and deprecations."""
    levels = {log: log.level for log in map(logging.getLogger, ("torch.onnx", "onnx_ir"))}
    for log in levels:
        log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)


def _converted(program: Program, translations: Mapping[Any, Any]) -> tuple[Any, list[str]]:
    """The ONNX model of `program`, and the names that its outputs are to get."""
    traced = program.traced(made_up_cloud(program.model, TRACED_POINTS))
    called = {node.target for node in traced.graph.nodes} - set(translations)
    if lacking := sorted(op.name() for op in called if getattr(op, "namespace", "") == "mmsparse"):
        raise ValueError(
            f"this model cannot be exported to ONNX, which lacks {', '.join(lacking)}. Write a "
            ".pt2 file instead"
        )
    names = list(traced.call_spec.out_spec.context)
    with _quiet():
        converted: Any = torch.onnx.export(
            traced,
            dynamo=True,
            opset_version=OPSET,
            custom_translation_table={torch.ops.aten.sort.stable: _stable_sort, **translations},
            verbose=False,
        )
    converted.rename_axes({converted.model.graph.inputs[0].shape[0].value: "P"})
    return converted.model, names


def _bytes_of(converted: Any) -> bytes:
    import onnx
    from onnxscript import ir

    for node in converted.graph.all_nodes():
        node.metadata_props.clear()  # where in torch each came from
    proto = ir.to_proto(converted)
    onnx.checker.check_model(proto)
    return proto.SerializeToString()


def serialise(model: Any, about: Mapping[str, Any], divisors: Divisors = ()) -> bytes:
    from mmsparse.export import onnx_ops, onnx_passes

    head: Any = getattr(model, "bbox_head", None)
    if is_standard(model):
        converted, names = _converted(PillarCandidates(model, divisors), {})
    else:
        program = (Segmentation if head is None else GroupedCandidates)(model, divisors)
        converted, names = _converted(program, onnx_ops.translations())
        onnx_passes.order_rows(converted.graph)
        onnx_passes.widen_integers(converted.graph)
        if head is not None:
            onnx_passes.add_suppression(converted.graph, head.suppression(), head.score_threshold)
    onnx_passes.name_outputs(converted.graph, names)
    converted.metadata_props[KEY] = json.dumps(about)
    return _bytes_of(converted)


def in_float16(contents: bytes) -> bytes:
    import onnx
    from onnxscript import ir, optimizer

    from mmsparse.export.onnx_float16 import join_branches, to_float16

    converted = ir.from_proto(onnx.load_from_string(contents))
    join_branches(converted.graph)
    to_float16(converted.graph)
    optimizer.remove_unused_nodes(converted)
    return _bytes_of(converted)


def runner(contents: bytes) -> Run:
    import onnx
    import onnxruntime

    proto = onnx.load_from_string(contents)
    for attribute in proto.graph.node[-1].attribute:
        if attribute.name == "score_threshold":
            attribute.f = 0
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # a failure is raised, and need not be printed too
    if any(opset.domain for opset in proto.opset_import):
        options.register_custom_ops_library(ort_library())
    with _as_runtime_error():
        providers = ["CPUExecutionProvider"]
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers)
    about = json.loads(session.get_modelmeta().custom_metadata_map[KEY])

    def run(points: Tensor) -> Boxes:
        with _as_runtime_error():
            arrays = session.run(None, {"points": points.numpy()})
        outputs = zip(proto.graph.output, arrays, strict=True)
        found = {output.name: torch.from_numpy(array) for output, array in outputs}
        return _suppressed(found, Suppression(**about["nms"])) if "nms" in about else found

    return run


@contextlib.contextmanager
def _as_runtime_error() -> Iterator[None]:
    """ONNX Runtime's errors have no base class of their own."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(str(error)) from None


def _suppressed(candidates: Boxes, rule: Suppression) -> Boxes:
    # Every group gets all candidates, and the others' with a score of 0.
    groups, each = torch.tensor(rule.groups), torch.arange(max(rule.groups) + 1)[:, None]
    found = Candidates(*(field.expand(1, len(each), *field.shape) for field in candidates.values()))
    found = found._replace(scores=found.scores * (groups[found.labels] == each))
    return trimmed(suppress(found, rule, 0))
