"""Passes of a model over points, for `predict` and for scoring alike."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import tee
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmsparse.datasets.encoding import Encoding
from mmsparse.graphs import GraphedCall
from mmsparse.inference.heights import HeightCover
from mmsparse.inference.inputs import Cloud, finite_rows, with_gaps
from mmsparse.inference.tiling import Output, Piece, detect_in_tiles
from mmsparse.models import Batch, Model

Sample = Mapping[str, Any]  # with an `id` and (P, C) float32 `points`
Check = Callable[[], None]

# Small clouds share a pass, up to these.
CLOUDS_A_PASS, POINTS_A_PASS, MAP_CELLS_A_PASS = 8, 2**19, 2**18
MOST_GRAPHED_POINTS = 2**21  # more gain nothing from a graph, which would keep their memory


class _NotReplayable(Exception):
    pass


class Passes:
    """Runs a model that is in evaluation mode: as a CUDA graph where it can, and else eagerly.

    A cloud that overflows 16 bits is run again in float32.

    Args:
        dtype: What the model computes in.
        cuda_graph: False never replays.
        divisors: For each value of a point, if the points are yet to be encoded. Fields that are
            not finite then become 0, and a row whose x, y or z is not finite is left out.
    """

    def __init__(
        self,
        model: Model,
        dtype: torch.dtype,
        cuda_graph: bool = True,
        divisors: Sequence[float] | None = None,
    ) -> None:
        self.model, self.dtype, self.cuda_graph = model, dtype, cuda_graph
        self._divisors: dict[Any, Tensor] = {}  # on each device
        if divisors is not None:
            self._divisors["cpu"] = torch.tensor(divisors, dtype=torch.float32, device="cpu")
        self._graphed = GraphedCall(model, {"points": np.nan, "samples_after": 0})
        self._lock = threading.Lock()  # threads share a graph's buffers
        self._weight = next(model.parameters(), torch.empty(0))
        by_map = MAP_CELLS_A_PASS // getattr(model, "map_cells", 1)
        self._most_clouds = min(CLOUDS_A_PASS, 1 << max(by_map.bit_length() - 1, 0))

    @property
    def device(self) -> torch.device:
        """Where the model is."""
        return self._weight.device

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    def run(self, jobs: Iterable[tuple[Sample, Check | None]]) -> Iterator[Output]:
        """The prediction for each sample. Its check is called first, or while the GPU works."""
        device = self.device
        replays = self.cuda_graph and device.type == "cuda" and self.model.predicts_padded()
        group: list[tuple[Sample, Check | None]] = []
        points = 0
        for job in jobs:
            points += len(job[0]["points"])
            if group and points > POINTS_A_PASS:
                yield from self._run_group(group, device, replays)
                group, points = [], len(job[0]["points"])
            group.append(job)
            if not replays or len(group) == self._most_clouds:
                yield from self._run_group(group, device, replays)
                group, points = [], 0
        if group:
            yield from self._run_group(group, device, replays)

    def over_pieces(self, cloud: Cloud, pieces: Iterable[Piece]) -> Iterator[Output]:
        """The prediction for each piece of `cloud`, in the cloud's frame."""
        ahead, behind = tee(pieces)
        outputs = self.run((cloud.sample(*piece), None) for piece in ahead)
        for output, (_, origin) in zip(outputs, behind, strict=True):
            yield moved(output, origin)

    def _run_group(
        self, group: Sequence[tuple[Sample, Check | None]], device: torch.device, replays: bool
    ) -> list[Output]:
        samples = [sample for sample, _ in group]

        def checks() -> None:
            for _, check in group:
                if check is not None:
                    check()

        outputs = None
        if replays and all(map(self._suits_a_graph, samples)):
            outputs = self._replay(samples, device, checks)
        else:
            checks()
        outputs = outputs or [self._run_eagerly(sample, device) for sample in samples]
        return [_without_phantoms(*pair) for pair in zip(outputs, samples, strict=True)]

    def _suits_a_graph(self, sample: Sample) -> bool:
        shape = np.shape(sample["points"])
        return shape[1:] == (self.model.in_channels,) and shape[0] <= MOST_GRAPHED_POINTS

    def _replay(
        self, samples: Sequence[Sample], device: torch.device, checks: Check
    ) -> list[Output] | None:
        """None leaves the samples to eager passes, which also name any fault of theirs."""
        clouds = [sample["points"] for sample in samples]
        sizes = [len(cloud) for cloud in clouds]
        points = _as_tensor(clouds[0] if len(clouds) == 1 else np.concatenate(clouds))
        # Few batch sizes need few graphs, and one large cloud must not slow the small ones down.
        batch_size = 1 << (len(clouds) - 1).bit_length()
        inputs = {
            "points": points,
            "batch_size": batch_size,
            "size_class": (len(points) >> 16).bit_length() // 2,
        }
        if batch_size > 1:
            after = np.arange(batch_size - 1, -1, -1, dtype=np.int32)[: len(sizes)]
            inputs["samples_after"] = torch.from_numpy(after.repeat(sizes))
        if self._divisors and device not in self._divisors:
            self._divisors[device] = self._divisors["cpu"].to(device)
        try:
            with self._lock:
                arrays = self._graphed.from_host(self._predict_padded, inputs, device, checks)
        except _NotReplayable as error:
            self.cuda_graph = False
            logging.getLogger(__package__).warning("running without a CUDA graph: %s", error)
            return None
        try:
            return None if arrays is None else self.model.unpadded(arrays, sizes)
        except (FloatingPointError, ValueError):
            return None

    def _predict_padded(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        points, batch_size = inputs["points"], inputs["batch_size"]
        if self._divisors:
            points = _encoded(points, self._divisors[points.device])
        batch_index = batch_size - 1 - inputs["samples_after"] if batch_size > 1 else None
        try:
            with _computing_in(self.dtype, points.device):
                return self.model.predict_padded(points, batch_index, batch_size)
        except (TypeError, ValueError) as error:  # as from a backbone that needs the grid's shape
            raise _NotReplayable(error) from error

    def _run_eagerly(self, sample: Sample, device: torch.device) -> Output:
        kept = None
        if self._divisors:
            kept = finite_rows(sample["points"])
            points = _as_tensor(sample["points"] if kept is None else sample["points"][kept])
            encoded = _encoded(points, self._divisors["cpu"])
            sample = {**sample, "points": encoded.numpy()}
        batch = Batch.pack([sample])
        for dtype in dict.fromkeys([self.dtype, torch.float32]):
            try:
                with torch.no_grad(), _computing_in(dtype, device):
                    (output,) = self.model.predict(self.model.prepare(batch))
                break
            except FloatingPointError as error:
                if dtype is torch.float32:
                    raise FloatingPointError(f"{batch.ids[0]}: {error}") from error
        if kept is not None and "boxes" not in output:
            output = {key: with_gaps(rows, kept) for key, rows in output.items()}
        return output


def device_of(model: torch.nn.Module) -> torch.device:
    """Where the model's weights are."""
    weight = next(model.parameters(), None)
    return torch.device("cpu") if weight is None else weight.device


def _computing_in(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    narrow = dtype is not torch.float32 and device.type == "cuda"
    return torch.autocast(device.type, dtype if narrow else None, narrow, cache_enabled=False)


def _as_tensor(points: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(points, np.float32, ["C", "A", "W"]))


def _encoded(points: Tensor, divisors: Tensor) -> Tensor:
    points = points / divisors
    points[:, 3:].nan_to_num_(0, 0, 0)
    return points


def _without_phantoms(output: Output, sample: Sample) -> Output:
    """With no points, a detector's biases alone could give boxes."""
    xyz = sample["points"][:, :3]
    if "boxes" not in output or any(np.isfinite(rows).all(1).any() for rows in (xyz[:1], xyz)):
        return output
    return {key: rows[:0] for key, rows in output.items()}


def moved(output: Output, origin: np.ndarray) -> Output:
    """A prediction for points that were measured from `origin`, with that added back."""
    if "boxes" in output:
        output["boxes"] = output["boxes"].astype(np.float64)
        output["boxes"][:, :3] += origin
    return output


def predict_sample(passes: Passes, sample: Sample, encoding: Encoding) -> Output:
    """The prediction for a dataset's sample, which covers as much of it as `predict` would."""
    model: Any = passes.model
    if not hasattr(model, "bbox_head") or not (encoding.recentre or encoding.block_size):
        try:
            return next(passes.run([(sample, None)]))
        except FloatingPointError as error:
            raise FloatingPointError(f"sample {error}") from error
    points = sample["points"]
    cloud = Cloud(f"sample {sample['id']}", points, np.asfortranarray(points[:, :3]))
    origin = np.zeros(3)
    cover = HeightCover(model, cloud.xyz, lambda pieces: passes.over_pieces(cloud, pieces))
    if encoding.block_size:
        return next(cover([(slice(None), origin)]))
    return detect_in_tiles(cloud.xyz, origin, model.point_range, encoding.floor, cover, cloud.name)
