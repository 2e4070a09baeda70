"""Starting a model from a checkpoint with other classes, range or inputs."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from mmengine.logging import print_log
from torch import Tensor, nn

from mmsparse.checkpoints import mmdet3d
from mmsparse.checkpoints.columns import Matched, compare, match_heights, match_inputs
from mmsparse.checkpoints.source import Fields, Source, read_source, row_names
from mmsparse.models import Model
from mmsparse.registry import WEIGHT_INITIALIZERS
from mmsparse.utils.files import StrPath

__all__ = ["Transfer", "transfer_weights"]


@dataclass(frozen=True)
class Transfer:
    """What a model took from a checkpoint. Keys are those of the state_dicts.

    Attributes:
        path: The checkpoint.
        loaded: The model's keys that were loaded, whole or in some rows or columns.
        not_loaded: Its other keys, each with the reason.
        unused: The checkpoint's keys for which the model has no place.
        notes: Lines on how classes, inputs and the height were matched.
        trained_on: The checkpoint's record of its training data, or an empty one.
    """

    path: Path
    loaded: list[str]
    not_loaded: dict[str, str]
    unused: list[str]
    notes: list[str]
    trained_on: dict[str, str] = field(default_factory=dict)

    def summary(self) -> str:
        """Returns a few lines for the log: what was loaded and matched, what was not, and why."""
        total = len(self.loaded) + len(self.not_loaded)
        lines = [f"Loaded {len(self.loaded)} of {total} tensors from {self.path}", *self.notes]
        by_reason = defaultdict(list)
        for key, reason in self.not_loaded.items():
            by_reason[reason].append(key)
        for reason, keys in by_reason.items():
            others = {*self.loaded, *self.not_loaded}.difference(keys)
            lines.append(f"Not loaded: {_parts(keys, others)}, as {reason}")
        if self.unused:
            parts = _parts(self.unused, [*self.loaded, *self.not_loaded])
            lines.append(f"Only in the checkpoint: {parts}")
        return "\n  ".join(lines)


def transfer_weights(model: Model, path: StrPath, fields: Fields | Iterable[str]) -> Transfer:
    """Gives `model` all that fits it of a checkpoint. Nothing in the file is imported or run.

    Rows that go by class are matched by name, and so are the columns that read the inputs.

    Args:
        model: What is not loaded keeps its values.
        path: A checkpoint of ours, one of mmdetection3d's from 1.0 on, or a bare state_dict.
        fields: The model's inputs after x, y and z: their names, or `Encoding.fields`, which
            also has their divisors.

    Returns:
        What was loaded and what was not.

    Raises:
        ValueError: If no weight fits. The model is then unchanged.
    """
    return transfer_from(model, read_source(path), fields)


def transfer_from(model: Model, source: Source, fields: Fields | Iterable[str]) -> Transfer:
    """As `transfer_weights`, from a checkpoint that `read_source` has read."""
    _check_variant(model, source)
    source = _for_module(source, model, "")
    fields = fields if isinstance(fields, Mapping) else dict.fromkeys(fields)
    matches = [
        _match_rows(model, source),
        _refuse_unnamed_heads(model, source),
        match_inputs(model, fields, source),
        match_heights(model, source),
    ]
    return _load(model, source, matches)


@WEIGHT_INITIALIZERS.register_module()
class Pretrained:
    """The `init_cfg` entry that loads a module from a file, without running anything in it.

    Tensors go by key and shape. Rows that go by class go by name, if the file records its classes.

    Args:
        checkpoint: Any file that `transfer_weights` reads.
        prefix: The name that the module has in the file, such as "backbone".
        map_location: Has no effect: the weights go to the module's device.
    """

    def __init__(self, checkpoint: StrPath, prefix: str = "", map_location: str = "cpu") -> None:
        self.checkpoint = checkpoint
        self.prefix = mmdet3d.our_name(f"{prefix.removesuffix('.')}.") if prefix else ""

    def __call__(self, module: nn.Module) -> None:
        source = _for_module(read_source(self.checkpoint), module, self.prefix)
        matches = [] if source.rows is None else [_match_rows(module, source)]
        print_log(_load(module, source, matches).summary(), "current")


def _check_variant(model: Model, source: Source) -> None:
    """The variants of a backbone have nearly the same weights, and use them otherwise."""
    backbones = [getattr(one, "backbone", None) for one in (model, source.model)]
    ours, theirs = (getattr(backbone, "variant", None) for backbone in backbones)
    if ours and theirs and ours != theirs and type(backbones[0]) is type(backbones[1]):
        raise ValueError(
            f"{source.path} is for the backbone's variant {theirs}, and the config has {ours}: "
            f"set model.backbone.variant={theirs}"
        )


def _for_module(source: Source, module: nn.Module, prefix: str) -> Source:
    """What lies under `prefix`, with the keys and layouts of `module`."""

    def within(table: dict) -> dict:
        return {key.removeprefix(prefix): v for key, v in table.items() if key.startswith(prefix)}

    if not (state := within(source.state)):
        parts = ", ".join(dict.fromkeys(key.partition(".")[0] for key in source.state))
        raise ValueError(f"{source.path} has no weights under the prefix {prefix!r}, only {parts}")
    state = mmdet3d.in_our_layouts(module, state, prefix, source.foreign)
    return replace(source, state=state, rows=source.rows and within(source.rows))


def _match_rows(module: nn.Module, source: Source) -> Matched:
    """A row may come from another key, as when its class has moved to another task."""
    ours, wanted = row_names(module), module.state_dict()
    if source.rows is None:
        return Matched({}, [], dict.fromkeys(ours, f"it goes by class, and {source.unknown}"))
    stored = {
        (name, key.rpartition(".")[2]): row
        for key, names in source.rows.items()
        if key in source.state and source.state[key].shape[:1] == (len(names),)
        for name, row in zip(names, source.state[key], strict=True)
    }
    state = {}
    refused = dict.fromkeys(ours, "it was for other classes")
    for key, names in ours.items():
        tensor, kind = wanted[key].clone(), key.rpartition(".")[2]
        for index, name in enumerate(names):
            if (row := stored.get((name, kind))) is None:
                continue
            if row.shape != tensor.shape[1:]:
                refused[key] = "its rows have another width"
                break
            tensor[index], state[key] = row, tensor
            refused.pop(key, None)
    classes = getattr(module, "classes", None)
    if not (ours and classes and source.classes):
        return Matched(state, [], refused)
    return Matched(state, [compare("Classes", classes, source.classes, "start untrained")], refused)


def _refuse_unnamed_heads(model: Model, source: Source) -> Matched:
    """A head that does not name its rows suits only the same classes in the same order."""
    ours, theirs = ([name.casefold() for name in one.classes or ()] for one in (model, source))
    keys = [
        f"{name}.{key}"
        for name, head in model.named_children()
        if ours != theirs and name.endswith("_head")
        if not any(hasattr(part, "row_names") for part in head.modules())
        for key in head.state_dict()
    ]
    reason = "it has no row_names(), and the file's classes are others or unknown"
    return Matched({}, [], dict.fromkeys(keys, reason))


def _load(module: nn.Module, source: Source, matches: list[Matched]) -> Transfer:
    wanted, state = module.state_dict(), dict(source.state)
    refused: dict[str, str] = {}
    for match in matches:
        state |= match.state
        refused |= match.refused
    for key, tensor in wanted.items():
        if key in state and key not in refused and state[key].shape != tensor.shape:
            refused[key] = f"it is {tuple(state[key].shape)} in the file, not {tuple(tensor.shape)}"
    # A bias means nothing without its weight, so a layer is loaded whole or not at all.
    by_layer = {_layer(key): refused[key] for key in reversed(wanted) if key in refused}
    not_loaded = {
        key: by_layer.get(_layer(key), "the file does not have it")
        for key in wanted
        if _layer(key) in by_layer or key not in state
    }
    loaded: dict[str, Tensor] = {key: state[key] for key in wanted if key not in not_loaded}

    weights = {key for key, tensor in wanted.items() if tensor.dim() > 1} or wanted.keys()
    if not loaded.keys() & weights:
        first = "".join(f": {key}, as {why}" for key, why in list(not_loaded.items())[:1])
        raise ValueError(
            f"nothing in {source.path} fits the model. Use a checkpoint of the same architecture; "
            "for a part of it, give `Pretrained` a prefix such as 'backbone.'. "
            f"The first that cannot be loaded{first}"
        )
    for key, tensor in loaded.items():
        if tensor.isnan().any():
            raise ValueError(f"{source.path} has NaN in {key}: use an earlier checkpoint")
    module.load_state_dict(wanted | loaded)
    unused = [key for key in source.state if key not in wanted]
    notes = [note for match in matches for note in match.notes]
    return Transfer(source.path, list(loaded), not_loaded, unused, notes, source.trained_on)


def _layer(key: str) -> str:
    return key.rpartition(".")[0]


def _parts(keys: Iterable[str], others: Collection[str]) -> str:
    """Names `keys` by the largest parts that hold none of `others`."""

    def prefixes(key: str) -> list[str]:
        steps = key.split(".")
        return [".".join(steps[: end + 1]) for end in range(len(steps))]

    shared = {prefix for key in others for prefix in prefixes(key)}
    parts = (next((one for one in prefixes(key) if one not in shared), key) for key in keys)
    return ", ".join(dict.fromkeys(parts))
