"""Inference, kernel maps included, replayed as one CUDA graph with one sync."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import nn

from ..ops.runtime.precision import allows_tf32, autocast_dtype, uses_tf32
from .capture import capture
from .obstacles import EagerLog, graph_obstacle
from .padded_call import HostCall, PaddedCall, Work
from .padded_inputs import checked_headroom
from .parts import Parts
from .snapshot import Snapshot

_MOST_GRAPHS = 8  # one is kept for each layout of the inputs, grid and precision


class _Graph(NamedTuple):
    call: PaddedCall
    graph: torch.cuda.CUDAGraph
    snapshot: Snapshot
    device: torch.device


class GraphedCall:
    """Runs any work on `model` without gradients, by replay if `graph_obstacle` allows that.

    The work may make new sites, and other rows that only the device counts, through
    `mmsparse.sparse.room.reserve_rows`. It is captured again when the inputs or those rows
    outgrow their room, and when the model changes.

    Args:
        model: All the modules that the work runs.
        padding: For the name of each input tensor whose length varies, the value of a spare row.
        headroom: Buffers have this many times the rows of the largest input so far.
    """

    def __init__(
        self,
        model: nn.Module,
        padding: Mapping[str, float] = MappingProxyType({}),
        headroom: float = 1.25,
    ) -> None:
        self.model, self._padding = model, dict(padding)
        self._headroom = checked_headroom(headroom)
        self._graphs: dict[Hashable, _Graph] = {}
        self._log = EagerLog()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_graphs": {}}

    def clear(self) -> None:
        """Frees the graphs and their buffers."""
        self._graphs.clear()

    def __call__(self, work: Work, inputs: Any) -> Any:
        """Returns `work(inputs)`, in tensors that later calls leave alone.

        Args:
            work: The same at every call. It gives sparse tensors, and dense ones of a fixed shape.
            inputs: CUDA tensors, sparse tensors and numbers, in any tuples, lists and mappings.
        """
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self(work, inputs)
        parts = Parts(inputs, self._padding, with_maps=False)
        first, grids = parts.tensors[0], [sites.spatial_shape for sites in parts.sets]
        key = first.device, autocast_dtype(first), uses_tf32(first), *grids, *parts.layout
        call = self._replay(key, PaddedCall, work, parts, first.device, lambda: None)
        return work(inputs) if call is None else call[0].results(parts, call[1])

    def from_host(
        self, work: Work, inputs: Any, device: torch.device, meanwhile: Callable[[], None]
    ) -> Any:
        """Runs `work` on a GPU with one copy of each input, and one of all the results.

        Args:
            work: The same at every call, with an autocast of its own. It gives dense tensors,
                which keep their spare rows.
            inputs: CPU tensors and numbers, in any tuples, lists and mappings.
            device: The model's.
            meanwhile: Called once, while the graph runs or else before it is captured.

        Returns:
            The results as NumPy arrays, or None if the model cannot be replayed.
        """
        parts = Parts(inputs, self._padding, with_maps=False)
        key = device, allows_tf32(), *parts.layout
        call = self._replay(key, HostCall, work, parts, device, meanwhile)
        return None if call is None else call[0].results(parts, call[1])

    def _replay(
        self,
        key: Hashable,
        kind: type[PaddedCall],
        work: Work,
        parts: Parts,
        device: torch.device,
        meanwhile: Callable[[], None],
    ) -> tuple[PaddedCall, list[int]] | None:
        """The call that now holds the results, and its rows in use. None if there is no graph."""
        found = self._graphs.get(key)
        if found is not None and found.call.inputs.fits(parts):
            found.call.load(parts)
            found.graph.replay()
            try:
                meanwhile()
                change = found.snapshot.change()  # while the graph runs
            finally:  # whoever comes next may be on another stream
                rows = found.call.read_rows(parts)
            if rows is not None and change is None:
                return found.call, rows
        else:
            meanwhile()

        outgrown = ([], []) if found is None else found.call.capacities
        found = None
        self._graphs.pop(key, None)  # frees its memory first
        obstacle = graph_obstacle(self.model, gradients=False)
        if obstacle is not None:
            self._log.name(obstacle)
            self.clear()
            return None
        if len(self._graphs) >= _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        for sites in parts.sets:
            sites.check()
        with _recording(device):
            call = kind(work, parts, self._headroom, outgrown, device)
            others = (one.graph for one in self._graphs.values() if one.device == device)
            with capture(next(others, None)) as graph:  # results never stay in a graph's memory
                call.run(work)
        self._graphs[key] = _Graph(call, graph, Snapshot(self.model, gradients=False), device)
        graph.replay()
        rows = call.read_rows(parts)
        if rows is None:
            raise RuntimeError("the model made other sites when it ran again on one input")
        return call, rows


@contextlib.contextmanager
def _recording(device: torch.device) -> Iterator[None]:
    # Casts that autocast has cached would be freed under the graph.
    dtype, enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
    autocast = torch.autocast("cuda", dtype, enabled, cache_enabled=False)
    with torch.inference_mode(False), torch.no_grad(), autocast, torch.cuda.device(device):
        torch.clear_autocast_cache()
        yield
