"""Any checkpoint that we can read, with what it tells of the meaning of its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mmsparse.checkpoints import mmdet3d, openpcdet, pointcept
from mmsparse.checkpoints.contents import entry, tensors_in
from mmsparse.checkpoints.files import FORMAT, load_checkpoint, samples_seen
from mmsparse.checkpoints.foreign import load_foreign_checkpoint, pickled_texts
from mmsparse.checkpoints.mmdet3d_meta import check_version, recorded_voxel_size
from mmsparse.config import schema, tree
from mmsparse.models import Model, build_model
from mmsparse.utils.files import StrPath

Fields = Mapping[str, float | str | None]  # each input's divisor, or None where that is not known


@dataclass(frozen=True)
class Source:
    """A checkpoint to start from.

    Attributes:
        path: Its file.
        state: Its tensors, under our names. Sparse weights are in the file's layout.
        classes: Its classes, or None if they are not known.
        rows: For each key that goes by class, the names of its rows. None if they are not known.
        fields: Its inputs after x, y and z, or None if they are not known.
        model: The model that its config describes, with untrained weights, if it can be built.
        settings: That config's `model` section, for a checkpoint of ours.
        trained_on: Its record of the training data.
        sweeps: How many earlier clouds it joined to each of a folder's.
        voxel_size: What a checkpoint of mmdetection3d's records as that, if anything.
        foreign: The state_dict as stored, if that is mmdetection3d's.
        unknown: Why the classes are not known.
    """

    path: Path
    state: dict[str, Tensor]
    classes: tuple[str, ...] | None = None
    rows: dict[str, list[str]] | None = None
    fields: Fields | None = None
    model: Model | None = None
    settings: dict[str, Any] | None = None
    trained_on: dict[str, str] = field(default_factory=dict)
    sweeps: int = 0
    voxel_size: list[float] | None = None
    foreign: dict[Any, Any] | None = None
    unknown: str = "the file does not record its classes"


def read_source(path: StrPath) -> Source:
    """Reads a checkpoint of ours, one of mmdetection3d's or a bare state_dict, and runs nothing."""
    path = Path(path).expanduser()
    if _is_ours(path):
        return _read_ours(path)
    if pointcept.is_pointcept_checkpoint(path):
        raise ValueError(f"{path} is Pointcept's: start from what `mmsparse convert` makes of it")
    if openpcdet.is_openpcdet_checkpoint(path):
        raise ValueError(f"{path} is OpenPCDet's: start from what `mmsparse convert` makes of it")
    contents = load_foreign_checkpoint(path)
    stored, meta = entry(contents, "state_dict"), entry(contents, "meta")
    stored = contents if stored is None else stored
    if not (tensors := tensors_in(stored)):
        raise ValueError(f"{path} holds no weights: it is no state_dict, and has none by that name")
    state = {mmdet3d.our_name(key): tensor for key, tensor in tensors.items()}
    if not mmdet3d.is_theirs(stored, meta):
        return Source(path, state)
    try:
        check_version(meta)
    except ValueError as error:
        raise ValueError(f"cannot start from {path}: {error}") from error
    classes = mmdet3d.recorded_classes(meta)
    with torch.random.fork_rng([]):
        rows = classes and row_names(mmdet3d.head_like_theirs(state, classes))
    # Every LiDAR config of theirs has the intensity first.
    fields, size = {"intensity": None}, recorded_voxel_size(meta)
    return Source(path, state, classes, rows or None, fields, voxel_size=size, foreign=stored)


def row_names(module: nn.Module) -> dict[str, list[str]]:
    """The `row_names()` of every head in `module`, by the keys of its state_dict."""
    heads: list[tuple[str, Any]] = list(module.named_modules())
    return {
        f"{name}.{key}".lstrip("."): rows
        for name, head in heads
        if hasattr(head, "row_names")
        for key, rows in head.row_names().items()
    }


def _is_ours(path: Path) -> bool:
    try:
        return any(text == FORMAT for _, text in pickled_texts(path))
    except Exception:  # whoever goes on to load the file says what is wrong with it
        return False


def _read_ours(path: Path) -> Source:
    contents = load_checkpoint(path)
    state, config = tensors_in(contents["state_dict"]), contents["config"]
    settings = tree.resolve(config, config)
    section, trained_on = settings.get("model"), samples_seen(contents)
    try:
        schema.check_registered(section, "model")
        with torch.random.fork_rng([]):  # a seeded run goes on as it would without the checkpoint
            model = build_model(section)
    except ValueError as error:
        unknown = f"its model cannot be built ({error})"
        return Source(path, state, settings=section or {}, trained_on=trained_on, unknown=unknown)
    dataset = settings.get("train_dataset") or settings.get("val_dataset")
    encoding = schema.encoding_of(dataset, model)
    fields, rows = encoding.fields if dataset else None, row_names(model)
    return Source(
        path, state, model.classes, rows, fields, model, section, trained_on, encoding.sweeps
    )
