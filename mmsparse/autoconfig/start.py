"""The checkpoint of `init --from`: its architecture, fitted to a folder's classes and inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mmsparse.autoconfig.text import literal, model_text
from mmsparse.checkpoints.source import Source, read_source
from mmsparse.checkpoints.transfer import Transfer, transfer_from
from mmsparse.config.run_config import load_config
from mmsparse.config.shipped import shipped_configs
from mmsparse.datasets.folder.reading import DETECTION, SEGMENTATION
from mmsparse.models import Model, VoxelDetector, VoxelSegmentor, build_model
from mmsparse.utils.files import StrPath

# Sized for the checkpoint's own data. A folder's dataset cuts its clouds up by itself.
_OF_OLD_DATA = ("init_cfg", "block_size", "block_overlap", "block_points")


@dataclass(frozen=True)
class Start:
    """A checkpoint and the architecture that holds it.

    Attributes:
        source: The checkpoint.
        model: Its model, untrained.
        section: That model's config.
        origin: For the user, where the architecture and the voxel size are from.
    """

    source: Source
    model: Any
    section: dict[str, Any]
    origin: str

    @property
    def task(self) -> str:
        return DETECTION if isinstance(self.model, VoxelDetector) else SEGMENTATION

    @property
    def voxel_size(self) -> list[float]:
        return list(self.source.voxel_size or self.model.voxel_size)

    def fitted(self, **own: Any) -> dict[str, Any]:
        """The `model` section with the folder's `own` values, and none that go by the old data."""
        return _without_old_data(self.section, self.model.classes) | own

    def text(self, section: dict[str, Any], in_channels: str = "3 + len(fields)") -> str:
        """The lines of a config that give `section` as its model, and load the checkpoint."""
        return f"""\
# Training starts from these weights. The model is theirs: a layer that you resize starts anew.
load_from = {literal(str(self.source.path.absolute()))}
{model_text(section, in_channels)}"""

    def report(self, section: dict[str, Any], fields: Mapping[str, float | str]) -> str:
        """What training will load into the model that `section` describes."""
        try:
            model = _build(section)
        except ValueError as error:
            raise ValueError(
                f"the model of {self.source.path} does not suit these clouds: {error}"
            ) from error
        return f"{self.origin}. In training:\n{transfer_from(model, self.source, fields).summary()}"


def read_start(path: StrPath) -> Start:
    """Finds a checkpoint's architecture: in its own config, or else among the shipped ones."""
    source = read_source(path)
    if source.settings is None:
        return _among_shipped(source)
    if not isinstance(source.model, VoxelDetector | VoxelSegmentor):
        reason = source.unknown if source.model is None else "its model is of a type of its own"
        raise ValueError(
            f"init cannot write a config for {source.path}, as {reason}. Copy the config that it "
            "was trained with, and set load_from in that"
        )
    return Start(source, source.model, source.settings, "The model is the checkpoint's")


def _among_shipped(source: Source) -> Start:
    fitting = []
    for name, path in shipped_configs().items():
        section = load_config(path).model
        model = _build(section)
        try:
            transfer = transfer_from(model, source, ())
        except ValueError:  # nothing fits
            continue
        if _is_same_architecture(model, source, transfer):
            size = "the file's" if source.voxel_size else "that config's, as the file records none"
            origin = f"The weights fit the model of {name}. The voxel size is {size}"
            same_keys = len(model.state_dict().keys() & source.state.keys())
            rank = model.voxel_size == source.voxel_size, same_keys - len(model.state_dict())
            fitting.append((rank, Start(source, model, section, origin)))
    if not fitting:
        raise ValueError(
            f"{source.path} has no config of ours, and its weights fit no shipped one. Write a "
            "config with its architecture, and set load_from in that"
        )
    return max(fitting, key=lambda pair: pair[0])[1]


def _is_same_architecture(model: Model, source: Source, transfer: Transfer) -> bool:
    """All must fit but the head's classes, which the folder will replace."""

    def head_layers(keys: Any) -> set[str]:
        return {key.split(".")[1] for key in keys if "_head." in key}

    misfits = [key for key in (*transfer.not_loaded, *transfer.unused) if "_head." not in key]
    return not misfits and head_layers(model.state_dict()) == head_layers(source.state)


def _build(section: Any) -> Any:
    with torch.random.fork_rng([]):
        return build_model(section)


def _without_old_data(value: Any, classes: Sequence[str]) -> Any:
    def is_by_class(item: Any) -> bool:
        is_table = isinstance(item, dict) and item and not isinstance(item.get("type"), str)
        return bool(is_table) and {*map(str.casefold, item)} <= {*map(str.casefold, classes)}

    if isinstance(value, list):
        return [_without_old_data(item, classes) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_old_data(item, classes)
        for key, item in value.items()
        if key not in _OF_OLD_DATA and not is_by_class(item)
    }
