"""Compares an exported file with the model that it came from, on made-up clouds."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mmsparse.datasets.encoding import PER_CLOUD, scaled
from mmsparse.export.programs import last_head
from mmsparse.export.scaling import Divisors
from mmsparse.models import Batch, QueryOutputs, VoxelDetector
from mmsparse.models.checks import NOT_FINITE
from mmsparse.sparse import SparseTensor

TRACED_POINTS, CHECKED_POINTS = 100, (0, 1, 777, 5000)
_NOISE, _DRAWS = 1e-3, 8  # the noise is well above rounding
FLOAT16_NOISE = 0.05
_TOLERANCE, _STRAY_SHARE = 0.01, 0.05

Run = Callable[[Tensor], Mapping[str, Tensor]]  # a detector's must use a score threshold of 0
Output = Mapping[str, np.ndarray]


def made_up_cloud(model: Any, count: int) -> Tensor:
    """(count, C): clumps of points, some of them past the edges of a detector's range."""
    rng, step = np.random.default_rng(count), np.array(model.voxel_size)
    low, high = np.reshape(getattr(model, "point_range", [-50 * step, 50 * step]), (2, 3))
    centres = rng.uniform(low, high, (count // 100 + 1, 3))
    spread = np.minimum(4 * step, (high - low) / 8)
    xyz = rng.normal(centres[rng.integers(len(centres), size=count)], spread)
    points = np.concatenate([xyz, rng.random((count, model.in_channels - 3))], 1)
    return torch.from_numpy(points).float().to(next(model.parameters()).device)


@torch.no_grad()
@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)  # which rounds more than the noise
def check(model: Any, run: Run, divisors: Divisors = (), noise: float = _NOISE) -> None:
    for count in CHECKED_POINTS:
        given, points = _unscaled_and_scaled(made_up_cloud(model, count), divisors)
        batch = Batch.pack([{"points": points.cpu().numpy()}])
        if isinstance(model, VoxelDetector):
            inputs = model.prepare(batch)
            outputs, finish = _before_choices(model, inputs.voxels)
        else:
            outputs = model.point_logits(batch)
        if not isinstance(outputs, Tensor):
            raise ValueError("only a model whose forward gives one tensor can be exported")
        if not outputs.isfinite().all():
            raise FloatingPointError(NOT_FINITE)
        got = {key: values.cpu().numpy() for key, values in run(given).items()}
        if not count:
            fault = "it gives results" if len(got["labels"]) else None
        elif isinstance(model, VoxelDetector):
            fault = _box_fault(got, _decoder(model, inputs.voxels, points, finish), outputs, noise)
        else:
            fault = _label_fault(got["labels"], outputs.cpu().numpy(), noise)
        if fault:
            raise ValueError(
                f"the exported model differs from the checkpoint, so nothing was written: for "
                f"{count} points, {fault}"
            )


def _unscaled_and_scaled(points: Tensor, divisors: Divisors) -> tuple[Tensor, Tensor]:
    """Made-up points with fields of their usual sizes, and what `predict` makes of those."""
    given, taken = points.clone(), points.clone()
    for column, divisor in enumerate(divisors, 3):
        given[:, column] *= 1000 if divisor == PER_CLOUD else float(divisor)
        taken[:, column] = torch.from_numpy(scaled(given[:, column].cpu().numpy(), divisor))
    return given, taken


def _label_fault(labels: np.ndarray, logits: np.ndarray, noise: float) -> str | None:
    if labels.shape != logits.shape[:1] or labels.min() < 0:
        return "it does not label every point"
    shortfall = logits.max(1) - logits[np.arange(len(labels)), labels]
    wrong = np.count_nonzero(shortfall > noise * np.abs(logits).max())
    return f"{wrong} labels differ" if wrong else None


def _before_choices(model: VoxelDetector, voxels: Any) -> tuple[Any, Callable[[Tensor], Any]]:
    """The last tensor before any boxes are chosen, and the way from it to the head's outputs."""
    outputs = model(voxels)
    if isinstance(outputs, SparseTensor):
        return outputs.features, outputs.with_features
    if isinstance(outputs, QueryOutputs):
        return model.features(voxels).head_map, model.bbox_head
    return outputs, lambda same: same


def _decoder(
    model: VoxelDetector, voxels: Any, points: Tensor, finish: Callable[[Tensor], Any]
) -> Callable[[Tensor], Output]:
    """From the tensor of `_before_choices` for one cloud to its final boxes, of any score."""
    head = copy.copy(last_head(model))
    head.score_threshold = 0  # a trained model finds nothing in these clouds
    if model.roi_head is None:
        return lambda outputs: head.decode(finish(outputs))[0]
    stage = model.first_stage_of(voxels, points)

    def decode(outputs: Tensor) -> Output:
        proposals = head.propose(model.bbox_head, finish(outputs))
        return head.detect(stage._replace(proposals=proposals)).trimmed()[0]

    return decode


class _FirstOfEquals(TorchFunctionMode):
    """Of equal scores, as empty ground has them, `topk` takes any and ONNX the first."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.topk, Tensor.topk) and len(args) == 2 and set(kwargs or ()) <= {"sorted"}:
            scores, count = args
            scores, places = scores.sort(descending=True, stable=True)
            return torch.return_types.topk((scores[..., :count], places[..., :count]))
        return func(*args, **(kwargs or {}))


def _box_fault(
    got: Output, decode: Callable[[Tensor], Output], outputs: Tensor, noise: float
) -> str | None:
    """Rounding decides between boxes with like scores, so only those that survive noise count."""
    generator = torch.Generator(outputs.device).manual_seed(0)
    want = decode(outputs)
    with _FirstOfEquals():
        others = [decode(outputs)]
    for _ in range(_DRAWS):
        errors = torch.empty_like(outputs).uniform_(-noise, noise, generator=generator)
        others.append(decode(outputs + errors))
    firm = np.all([_found_in(want, other) for other in others], 0)
    most = max(len(one["labels"]) for one in (want, *others))
    # Other proposals or queries can change the best score.
    best, *bests = (one["scores"].max(initial=0) for one in (got, want, *others))
    if not np.isclose(best, np.clip(best, min(bests), max(bests)), rtol=_TOLERANCE, atol=1e-6):
        return f"its best score is {best:.4g}, not {bests[0]:.4g}"
    if (lost := np.count_nonzero(firm & ~_found_in(want, got))) > _STRAY_SHARE * firm.sum():
        return f"it lacks {lost} of {firm.sum()} boxes"
    if len(got["labels"]) > (1 + _STRAY_SHARE) * most + 1:
        return f"it gives {len(got['labels'])} boxes, not {len(want['labels'])}"
    return None


def _found_in(boxes: Output, others: Output) -> np.ndarray:
    """(K,) bool: which of `boxes` have a twin."""
    rows, twins = (np.column_stack([one[key] for key in boxes]) for one in (boxes, others))
    tolerances = np.full_like(rows, _TOLERANCE)
    tolerances[:, 3:6] *= np.maximum(rows[:, 3:6], 1)  # sizes are exponentials
    pairs = zip(rows, tolerances, strict=True)
    return np.array([(abs(twins - row) <= most).all(1).any() for row, most in pairs], bool)
