"""A training step's forward and backward passes, replayed as one CUDA graph."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from .capture import capture
from .obstacles import EagerLog, graph_obstacle
from .padded_inputs import PaddedInputs, checked_headroom
from .parts import Parts
from .snapshot import Snapshot

Result = TypeVar("Result")
EAGER_STEPS = 2  # libraries choose their kernels in these, which they cannot do under capture


class GraphedStep(Generic[Result]):
    """Runs a training step eagerly twice, and from then on by replay, with no sync.

    The inputs bring their kernel maps. Those that outgrow the buffers are captured again.

    Args:
        padding: For the name of each input tensor whose length varies, the value of a spare row.
        model: The model that the steps run. Whenever it gains a hook, or changes a mode, a setting
            or a tensor's place, steps run eagerly until it can be captured again. Without it,
            the caller vouches that none of this happens.
        headroom: Buffers have this many times the rows of the largest input so far. Every step pays
            for the spare rows in dense layers, while a run meets few new largest inputs.

    Attributes:
        replays: How many steps were replayed.
    """

    def __init__(
        self, padding: Mapping[str, float], model: nn.Module | None = None, headroom: float = 1.05
    ) -> None:
        self._padding, self._model, self._headroom = padding, model, checked_headroom(headroom)
        self._captured: tuple[PaddedInputs, torch.cuda.CUDAGraph, Result] | None = None
        self._snapshot: Snapshot | None = None
        self._capacities: list[int] | None = None
        self._eager_steps = self._changes_in_a_row = self.replays = 0
        self._log = EagerLog()

    def __call__(self, work: Callable[[Any], Result], inputs: Any) -> Result:
        """`work(inputs)`, in tensors that the next call overwrites.

        Args:
            work: The forward and backward passes. It must be the same at every call.
            inputs: Tensors, sparse tensors and numbers, in any tuples, lists and mappings.
        """
        if self._model is not None:
            self._follow(self._model)
        if self._eager_steps < EAGER_STEPS:
            self._eager_steps += 1
            return work(inputs)
        parts = Parts(inputs, self._padding, with_maps=True)
        if self._captured is not None and self._captured[0].fits(parts):
            self._captured[0].load(parts)
        else:
            self._drop_graph()
            padded = PaddedInputs(parts, self._headroom, self._capacities)
            mirrored = padded.mirror(parts)
            with capture() as graph:
                result = work(mirrored)
            self._captured, self._capacities = (padded, graph, result), padded.capacities
        self._captured[1].replay()
        self.replays += 1
        return self._captured[2]

    def _follow(self, model: nn.Module) -> None:
        """Starts the eager steps anew unless `model` can be replayed and is as it was."""
        change = None if self._snapshot is None else self._snapshot.change()
        self._changes_in_a_row = 0 if change is None else self._changes_in_a_row + 1
        if self._snapshot is not None and change is None:
            return
        self._drop_graph()
        obstacle = graph_obstacle(model)
        if obstacle is not None or self._changes_in_a_row > 1:
            self._log.name(obstacle or f"{change} at every step")
        self._snapshot = Snapshot(model, gradients=True) if obstacle is None else None
        self._eager_steps = 0

    def _drop_graph(self) -> None:
        if self._captured is not None:
            torch.cuda.synchronize()  # the last replay may still use the memory that is freed next
            self._captured = None
