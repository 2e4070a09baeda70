"""Weights whose columns stand for a point's values, or for slices of the height."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmsparse.checkpoints.source import Fields, Source
from mmsparse.models import BEVBackbone, Model, SparseEncoder

_LAST_NORM = "middle_encoder.conv_out.1.weight"
_HEIGHT_READER = "backbone.blocks.0.0.weight"


class Matched(NamedTuple):
    """The checkpoint's tensors in the model's shapes, lines for the log, and reasons by key."""

    state: dict[str, Tensor]
    notes: list[str]
    refused: dict[str, str]


def match_inputs(model: Model, fields: Fields, source: Source) -> Matched:
    """Puts the columns of the layers that read the points in the order of `fields`.

    A new field gets zero weights, so that the model computes what the checkpoint did.
    """
    ours, wanted = _input_names(fields, model.in_channels), model.state_dict()
    columns, state = _input_columns(model, ours), source.state
    width = source.model.in_channels if source.model else model.in_channels
    if key := next((key for key in columns if key in state and state[key].dim()), None):
        width = model.in_channels + state[key].shape[-1] - wanted[key].shape[-1]
    if source.fields is not None:
        theirs = _input_names(source.fields, width)
    elif width == model.in_channels:
        return Matched({}, ["Inputs: the file does not name them, so they keep their order"], {})
    else:
        theirs = _input_names({}, width)

    notes = [compare("Inputs", ours, theirs, "start at zero weight")]
    if source.fields is not None:
        notes += _other_divisors(fields, source.fields)
    if ours == theirs:
        return Matched({}, notes, {})
    if not columns:
        reason = "it may read the inputs, which differ, and its part has no input_columns()"
        fitting = (key for key, tensor in wanted.items() if model.in_channels in tensor.shape[1:])
        return Matched({}, notes, dict.fromkeys(fitting, reason))
    stored = _input_columns(model, theirs)
    moved = {
        key: _take_columns(wanted[key], names, state[key], stored[key], -1)
        for key, names in columns.items()
        if key in state
    }
    return Matched({key: one for key, one in moved.items() if one is not None}, notes, {})


def match_heights(model: Any, source: Source) -> Matched:
    """Matches the slices that `SparseEncoder` folds into channels, in the layer after it."""
    encoder, backbone = (getattr(model, name, None) for name in ("middle_encoder", "backbone"))
    weight, last = source.state.get(_HEIGHT_READER), source.state.get(_LAST_NORM)
    known = isinstance(encoder, SparseEncoder) and isinstance(backbone, BEVBackbone)
    wanted = model.state_dict()
    if not known or weight is None or last is None or weight.dim() != 4:
        return Matched({}, [], {})
    channels = len(wanted[_LAST_NORM])
    if last.shape != (channels,):
        return Matched({}, [], {_HEIGHT_READER: "the encoder before it has another width"})
    ours, theirs = wanted[_HEIGHT_READER].shape[1] // channels, weight.shape[1] // channels
    shift = _slices_above(model, source.model)
    shift = shift if -ours < shift < theirs else 0
    if ours == theirs and not shift:
        return Matched({}, [], {})
    moved = _take_columns(
        wanted[_HEIGHT_READER],
        [(channel, level + shift) for channel in range(channels) for level in range(ours)],
        weight,
        [(channel, level) for channel in range(channels) for level in range(theirs)],
        1,
    )
    note = (
        f"Height: the checkpoint has {theirs} slices and the model {ours}, matched "
        f"{'by height' if shift else 'from the bottom up'}; new ones start at zero weight"
    )
    return Matched({}, [], {}) if moved is None else Matched({_HEIGHT_READER: moved}, [note], {})


def compare(title: str, ours: Iterable[str], theirs: Iterable[str], fate: str) -> str:
    """A line on which of two lists' names agree, in any letter case. `fate` is that of new ones."""
    now, then = ({name.casefold(): name for name in names} for names in (ours, theirs))
    groups = {
        "matched": [name for key, name in now.items() if key in then],
        f"new, and {fate}": [name for key, name in now.items() if key not in then],
        "only in the checkpoint": [name for key, name in then.items() if key not in now],
    }
    parts = (f"{', '.join(names)} ({what})" for what, names in groups.items() if names)
    return f"{title}: {'; '.join(parts)}"


def _input_names(fields: Fields, width: int) -> list[str]:
    """Inputs after the fields, such as a sweep's age, match where there are as many of them."""
    names = ["x", "y", "z", *map(str.casefold, fields)][:width]
    rest = width - len(names)
    return names + [f"unnamed input {index + 1} of {rest}" for index in range(rest)]


def _other_divisors(ours: Fields, theirs: Fields) -> list[str]:
    # Divisors bring each sensor's units near 1. Undoing them would spoil that, so they are listed.
    before = {name.casefold(): divisor or "an unknown number" for name, divisor in theirs.items()}
    return [
        f"{name} is divided by {now}, and was by {then}; its weights are unchanged"
        for name, now in ours.items()
        if now is not None and (then := before.get(name.casefold(), now)) != now
    ]


def _input_columns(model: nn.Module, names: list[str]) -> dict[str, list[str]]:
    """For each key whose last axis goes by input, the names along it for inputs called `names`."""
    parts: list[tuple[str, Any]] = list(model.named_modules())
    if branch := getattr(model, "point_branch", None):  # it reads the points for the backbone
        parts = [("point_branch", branch)]
    return {
        f"{prefix}.{key}".lstrip("."): columns
        for prefix, part in parts
        if hasattr(part, "input_columns")
        for key, columns in part.input_columns(names).items()
    }


def _take_columns(
    wanted: Tensor, ours: Sequence[Any], stored: Tensor, theirs: Sequence[Any], axis: int
) -> Tensor | None:
    """`stored` in the shape of `wanted`, or None if they differ along another axis too."""
    shape = list(wanted.shape)
    shape[axis] = len(theirs)
    if list(stored.shape) != shape:
        return None
    # A new column of a norm keeps its neutral values: the zero weights come after it.
    result = torch.zeros_like(wanted) if wanted.dim() > 1 else wanted.clone()
    places = {name: place for place, name in enumerate(theirs)}
    for column, name in enumerate(ours):
        if name in places:
            result.select(axis, column).copy_(stored.select(axis, places[name]))
    return result


def _slices_above(model: Any, old: Any) -> int:
    """By how many slices the range now starts higher, or 0 unless the two grids line up."""
    if not hasattr(old, "point_range") or model.voxel_size[2] != old.voxel_size[2]:
        return 0
    thickness = 2 * model.middle_encoder.stride * model.voxel_size[2]
    shift = (model.point_range[2] - old.point_range[2]) / thickness
    return round(shift) if abs(shift - round(shift)) < 1e-3 else 0
