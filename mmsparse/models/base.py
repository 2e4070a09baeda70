"""What the engine asks of a model."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from mmsparse.models.initialization import InitConfig, check_init_cfg, initialize_weights
from mmsparse.registry import MODELS
from mmsparse.structures.batch import Batch
from mmsparse.utils.checks import check_count
from mmsparse.utils.classes import check_classes


class Model(nn.Module, ABC):
    """A model whose work is split so that a training step never waits for the device.

    Args:
        classes: The names of the classes, in the order of their labels.
        in_channels: How many values a point has, x, y and z among them.

    Attributes:
        init_cfg: What `init_weights` applies.
        padding: Set where `loss` can be replayed as a CUDA graph on padded inputs. For each field
            of the inputs whose length varies, the value that marks a spare row.
    """

    padding: Mapping[str, float] | None = None
    init_cfg: InitConfig = None

    def __init__(self, classes: Sequence[str], in_channels: int) -> None:
        super().__init__()
        self.classes = check_classes(classes)
        self.in_channels = check_count("in_channels", in_channels, 3)

    def init_weights(self) -> None:
        """Applies the `init_cfg` of the model and its parts. A fresh training calls it once."""
        initialize_weights(self)

    @abstractmethod
    def prepare(self, batch: Batch) -> Any:
        """Does all that needs no weights: the copy to the device, voxels, kernel maps, targets.

        Every sync belongs here. The trainer calls it on a side stream, while the previous step
        is still running.

        Args:
            batch: The samples, on the host.

        Returns:
            The inputs of `loss` in training mode, and of `predict` otherwise.
        """

    @abstractmethod
    def loss(self, inputs: Any) -> dict[str, Tensor]:
        """Returns the terms of the loss on prepared `inputs`: scalars to sum. It must not sync."""

    @abstractmethod
    def predict(self, inputs: Any) -> list[dict[str, np.ndarray]]:
        """Returns one prediction for each sample of the prepared `inputs`, as named arrays."""

    def predicts_padded(self) -> bool:
        """Returns whether `predict_padded` and `unpadded` give what `prepare` and `predict` do."""
        return False

    def predict_padded(
        self, points: Tensor, batch_index: Tensor | None, batch_size: int
    ) -> dict[str, Tensor]:
        """All the way from points to results with no sync, for a CUDA graph.

        Args:
            points: (P, C) on the model's device. A row whose x, y or z is not finite is spare.
            batch_index: (P,) int32, each point's sample, never falling. None is for a single cloud.
            batch_size: The number of samples, of which the last may be empty.

        Returns:
            Tensors whose shapes depend on no value.
        """
        raise NotImplementedError

    def unpadded(
        self, arrays: Mapping[str, np.ndarray], sizes: Sequence[int]
    ) -> list[dict[str, np.ndarray]]:
        """Returns the predictions in the `arrays` of `predict_padded`, for clouds of `sizes` rows.

        It raises a FloatingPointError after an overflow, and a ValueError for a cloud that
        `prepare` would refuse.
        """
        raise NotImplementedError

    def _points(self, batch: Batch) -> Tensor:
        points = batch["points"]
        if points.shape[1] != self.in_channels:
            raise ValueError(
                f"the model takes {self.in_channels} values a point (model.in_channels), but "
                f"sample {batch.ids[0]} has {points.shape[1]}"
            )
        return points


def keeps(module: nn.Module, owner: type, *methods: str) -> bool:
    """Whether `module` has these `methods` of its class `owner`, and no replacement of one."""
    kind, own = type(module), vars(module)
    return all(name not in own and getattr(kind, name) is getattr(owner, name) for name in methods)


def build_model(section: Mapping[str, Any] | None) -> Model:
    """Builds a model. It opens no file and leaves `init_cfg` to `Model.init_weights`.

    Args:
        section: A config's `model`, with its references resolved.

    Returns:
        The model, on the CPU and in training mode.
    """
    if section is None:
        raise ValueError("the config has no model")
    return build_part("model", section)


def build_part(name: str, config: Mapping[str, Any], **derived: Any) -> Any:
    """Builds a registered module, which may have an `init_cfg` whatever its constructor takes.

    Args:
        name: The part's key in the config, for errors.
        config: Its `type` and arguments.
        derived: The arguments that follow from the rest of the model.
    """
    if not isinstance(config, Mapping) or "type" not in config:
        raise ValueError(f"{name} must be a dict with a type, not {config!r}")
    for key in derived:
        if key in config:
            raise ValueError(f"{name}.{key} follows from the rest of the model and cannot be set")
    arguments = {**config, **derived}
    try:
        if "init_cfg" in config and not takes_argument(config, "init_cfg"):
            del arguments["init_cfg"]
        part = MODELS.build(arguments)
        if config.get("init_cfg") is not None:
            check_init_cfg(part, config["init_cfg"])
            part.init_cfg = config["init_cfg"]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from error
    return part


def takes_argument(config: Any, name: str) -> bool:
    """Whether the constructor of the part that `config` describes has the argument `name`."""
    kind = config.get("type") if isinstance(config, Mapping) else None
    kind = MODELS.find(kind) if isinstance(kind, str) else kind
    return callable(kind) and name in inspect.signature(kind).parameters
