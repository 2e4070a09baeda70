"""The steps that a sample passes through: what counts as one, and how it is built and run."""

import functools
import inspect
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mmsparse.registry import TRANSFORMS
from mmsparse.structures.sample import Sample, name_of

if TYPE_CHECKING:
    from mmsparse.datasets.base import LidarDataset

Seed = int | Sequence[int]

# While a training batch is made: the epochs that its run has to go, its own included.
EPOCHS_LEFT: ContextVar[float] = ContextVar("epochs_left", default=math.inf)


class Transform(ABC):
    """A step of a pipeline that is given a random generator and the dataset.

    A step that needs neither may be any callable from a sample to a sample.
    """

    def prepare(self, dataset: "LidarDataset") -> None:  # noqa: B027 (most need nothing)
        """Checks the settings against `dataset`, and builds whatever workers will share."""

    @abstractmethod
    def __call__(
        self, sample: Sample, rng: np.random.Generator, dataset: "LidarDataset"
    ) -> Sample | None:
        """Transforms one sample.

        Args:
            sample: It may be changed in place.
            rng: Seeded for this sample.
            dataset: Where the sample came from, and other frames can be loaded.

        Returns:
            The new sample, or None to go on with `sample`.
        """

    def require(self, dataset: "LidarDataset", key: str) -> None:
        """For `prepare`: raises a ValueError unless the frames of `dataset` have `key`."""
        if key not in dataset.load(0):
            raise ValueError(
                f"{type(self).__name__} needs {key.replace('_', ' ')}, and this "
                f"{type(dataset).__name__} has none"
            )


Step = Transform | Callable[[Sample], Sample | None]
Pipeline = Sequence[Mapping[str, Any] | Step]


def build_transforms(steps: Pipeline) -> list[Step]:
    """`steps`, with each config among them built."""
    if not isinstance(steps, list | tuple):
        raise TypeError(f"expected a list of transforms, not {steps!r}")
    built = [_build(dict(step)) if isinstance(step, Mapping) else step for step in steps]
    for step in built:
        if not callable(step) or isinstance(step, type):
            raise TypeError(
                f"a transform is a dict(type=...), a function or a callable object, not {step!r}"
            )
    return built


def _build(config: dict[str, Any]) -> Step:
    kind = config.get("type")
    found = TRANSFORMS.find(kind) if isinstance(kind, str) else kind
    if inspect.isfunction(found):  # mmengine would call it now, with no sample
        settings = {key: value for key, value in config.items() if key != "type"}
        try:
            inspect.signature(found).bind("sample", **settings)
        except TypeError as error:
            raise TypeError(
                f"{found.__name__} must take a sample and its settings: {error}"
            ) from None
        return functools.partial(found, **settings)
    return TRANSFORMS.build(config)


def prepare_transforms(steps: Sequence[Step], dataset: "LidarDataset") -> None:
    """Lets each `Transform` among `steps` prepare for `dataset`."""
    for step in steps:
        if isinstance(step, Transform):
            step.prepare(dataset)


def apply_transform(
    step: Step, sample: Sample, rng: np.random.Generator, dataset: "LidarDataset"
) -> Sample:
    """The sample after `step`, which may be of either kind. Arguments are as for `Transform`."""
    described = {key: sample[key] for key in ("id", "fields") if key in sample}
    if isinstance(step, Transform):
        result = step(sample, rng, dataset)
        result = sample if result is None else result
    else:
        result = step(sample)
    if isinstance(result, dict) and "points" in result:
        return described | result  # a new dict that forgot these would lose its vectors
    function = step.func if isinstance(step, functools.partial) else step
    name = getattr(function, "__name__", type(step).__name__)
    if result is None:
        # To draw another, as mmengine does, would score some frames twice and others never.
        raise ValueError(
            f"the transform {name} returned None for {name_of(sample)}. It must return the sample, "
            "even one that it changed in place. To leave frames out, drop them from the dataset"
        )
    raise ValueError(
        f"the transform {name} must return a dict with points, but returned a "
        f"{type(result).__name__} without them for {name_of(sample)}"
    )


@contextmanager
def seeded_globals(seed: Seed) -> Iterator[None]:
    """Seeds the global generators of Python, NumPy and torch's CPU, and restores them after."""
    # A child of the seed, so that these repeat none of the numbers of `default_rng(seed)`.
    seeds = np.random.SeedSequence(seed).spawn(1)[0].generate_state(3).tolist()
    states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        random.seed(seeds[0])
        np.random.seed(seeds[1])
        torch.default_generator.manual_seed(seeds[2])
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
