"""The checked settings of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from mmengine.utils import import_modules_from_strings

from mmsparse.config import schema, short_keys, tree
from mmsparse.config.files import Layer, as_data, read_layers, stated_keys
from mmsparse.config.overrides import apply_override
from mmsparse.config.shipped import find_config
from mmsparse.registry import SCOPE, default_scope
from mmsparse.utils.checks import check_count
from mmsparse.utils.classes import check_classes
from mmsparse.utils.files import StrPath

Section = dict[str, Any]
_AMP = {"float16": torch.float16, "bfloat16": torch.bfloat16, True: torch.float16, False: None}


@dataclass(frozen=True)
class RunConfig:
    """What `load_config` gives: each key of a config as an attribute, with references resolved.

    Attributes:
        source: The config before resolving, as a checkpoint stores it.
        overridden: The dotted keys of the overrides.
        model, train_dataset, val_dataset, metric: What the registries build.
        optimizer, schedule, epochs, batch_size, seed, sync_norms: How the model is trained.
        amp, cuda_graph, device, workers: How the steps are computed.
        log_interval, checkpoint_interval, val_interval: In steps.
        keep_checkpoints: How many are kept.
        optim_wrapper, param_scheduler, auto_scale_lr, default_hooks, custom_hooks: As in mmengine.
        load_from, custom_imports, default_scope, vis_backends, visualizer: Likewise.
    """

    source: dict[str, Any] = field(repr=False)
    overridden: frozenset[str]
    model: Section
    train_dataset: Section | None = None
    val_dataset: Section | None = None
    metric: Section | list[Section] | None = None
    optimizer: Section | None = None
    schedule: Section | None = None
    epochs: int = 1
    batch_size: int = 1
    seed: int = 0
    sync_norms: bool = False
    amp: str | bool = False
    cuda_graph: bool = True
    device: str | None = None
    workers: int | None = None
    log_interval: int = 50
    checkpoint_interval: int = 2000
    keep_checkpoints: int = 3
    val_interval: int | None = None
    vis_backends: list[Section] | None = None
    visualizer: Section | None = None
    optim_wrapper: Section | None = None
    param_scheduler: Section | list[Section] | None = None
    auto_scale_lr: Section | None = None
    default_hooks: dict[str, Section | None] | None = None
    custom_hooks: list[Section] | None = None
    load_from: str | None = None
    custom_imports: Section | None = None
    default_scope: str = SCOPE

    def __post_init__(self) -> None:
        for name in _SETTINGS:
            if type(value := getattr(self, name)) is int and name != "amp":
                check_count(name, value, 0 if name in ("seed", "workers") else 1, 2**32 - 1)
        if self.workers is not None:
            check_count("workers", self.workers, 0, 256)
        if self.val_interval is not None:
            check_count("val_interval", self.val_interval, 1)
        if not isinstance(self.load_from, str | None):
            raise ValueError(f"load_from must be the path of a checkpoint, not {self.load_from!r}")
        for name in ("cuda_graph", "sync_norms"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {value!r}")
        if not isinstance(self.amp, str | bool) or self.amp not in _AMP:
            raise ValueError(f"amp must be float16, bfloat16 or False, not {self.amp!r}")
        with default_scope(self.default_scope):
            for name in (
                "model",
                "train_dataset",
                "val_dataset",
                "metric",
                "optimizer",
                "schedule",
            ):
                if (value := getattr(self, name)) is not None or name == "model":
                    schema.check_section(name, value)
            short_keys.check(self)

    def torch_device(self) -> torch.device:
        """Returns the device that the run uses."""
        return choose_device(self.device)

    def amp_dtype(self, device: torch.device) -> torch.dtype | None:
        """Returns the type to autocast to on `device`. The CPU always computes in float32."""
        return amp_type(self.amp, self.optim_wrapper) if device.type == "cuda" else None

    def resolved(self) -> dict[str, Any]:
        """Returns every key with the value in force, defaults included."""
        shared = tree.resolve(self.source, self.source)
        return shared | {name: getattr(self, name) for name in _SETTINGS}


_SETTINGS = [setting.name for setting in fields(RunConfig)[2:]]


def amp_type(amp: str | bool, optim_wrapper: Section | None) -> torch.dtype | None:
    """The 16-bit type, if any, that these keys of a config ask for."""
    wrapper = optim_wrapper or {}
    mixed = wrapper.get("type") == "AmpOptimWrapper"
    return _AMP[(wrapper.get("dtype") or "float16") if mixed else amp]


def choose_device(name: str | None) -> torch.device:
    """By default the GPU, if there is one."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    choices = ["cpu", *(["cuda"] if count else []), *(f"cuda:{i}" for i in range(count))]
    if name is not None and name not in choices:
        raise ValueError(f"device is {name}, but this machine has {', '.join(choices)}")
    device = torch.device(name or ("cuda" if count else "cpu"))
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def load_config(
    config: StrPath | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> RunConfig:
    """Reads and checks a config. A key that nothing would read raises a ValueError.

    Args:
        config: An mmengine config file, the name of a shipped one, or a file's contents.
        overrides: New values by dotted key, such as `{"optimizer.lr": 0.001}`.

    Returns:
        The settings, for `train`, `evaluate_checkpoint` or `Trainer`.
    """
    overrides = dict(overrides or {})
    if isinstance(config, Mapping):
        layers = [Layer(as_data(config), set(config))]
    else:
        layers = read_layers(find_config(Path(config).expanduser()))
    source = as_data(layers[0].source)
    named = set().union(*(_class_names(layer.source) for layer in layers))
    known = set(_SETTINGS) | tree.references(source)

    if "classes" in overrides:
        apply_override(source, "classes", overrides["classes"], ())
    classes = check_classes(source["classes"]) if "classes" in source else ()
    source = _without(source, named - _class_names(source))
    for key in sorted(overrides, key=lambda key: key.count(".")):  # a whole before its parts
        if key.startswith("classes."):
            raise ValueError(f"{key}: give classes as a whole list")
        apply_override(source, key, overrides[key], classes)
    _drop_replaced(source, layers, overrides)

    used = set(_SETTINGS) | tree.references(source)
    given = {key.partition(".")[0] for key in overrides}
    for name in [name for name in source if name not in used]:
        if name not in known or name in given:
            raise ValueError(f"nothing in the config uses {name}{_hint(name, used, source)}")
        del source[name]  # every use of it was overridden
    if "model" not in source:
        raise ValueError("the config has no model")
    settings = {name: tree.resolve(source[name], source) for name in _SETTINGS if name in source}
    schema.check_arguments(RunConfig, settings, "")
    for key in unread_keys(settings["model"]):
        if key in overrides:
            instead = key.replace("bbox_head", "roi_head")
            raise ValueError(f"{key} has no effect before a second stage: set {instead}")
    if settings.get("custom_imports"):
        _import_named(settings["custom_imports"])
    return RunConfig(source, frozenset(overrides), **settings)


def unread_keys(model: Mapping[str, Any]) -> list[str]:
    """The dotted keys that `model` may inherit, but whose namesakes in its second stage count."""
    if tree.at(model, "roi_head.type") != "GridRoIHead":
        return []
    limits = "candidates", "score_threshold", "nms_iou", "max_boxes"
    return [f"model.bbox_head.{name}" for name in limits]


def _import_named(custom_imports: Any) -> None:
    try:
        import_modules_from_strings(**custom_imports)
    except (ImportError, TypeError) as error:
        raise ValueError(
            f"custom_imports: {error}. It must be like dict(imports=['my_package.models']), with "
            "packages that are installed or on PYTHONPATH"
        ) from error


def _drop_replaced(source: dict[str, Any], layers: list[Layer], overrides: Section) -> None:
    """Takes out the keys that others replace, unless they were stated later than those."""

    def stated_at(key: str) -> int:  # 0 is the overrides, 1 the file, and then come its bases
        if any(f"{one}.".startswith(f"{key}.") or key.startswith(f"{one}.") for one in overrides):
            return 0
        top = key.partition(".")[0]
        depths = (depth for depth, layer in enumerate(layers, 1) if top in layer.stated)
        return next(depths, len(layers))

    for short, long in short_keys.REPLACED_BY:
        if short in source and (value := tree.at(source, long)) is not None and value is not False:
            if source[short] is not None and stated_at(short) < max(stated_at(long), 1):
                raise ValueError(f"{short} would change nothing, as {long} replaces it: set that")
            del source[short]
    # A reference batch belongs to the rate that it was stated with.
    if depth := source.get("auto_scale_lr") and stated_at("auto_scale_lr"):
        later = stated_keys(overrides).union(*(layer.stated for layer in layers[: depth - 1]))
        if later & set(short_keys.RATES) or _rate(layers[depth - 1].source) != _rate(source):
            del source["auto_scale_lr"]


def _rate(source: dict[str, Any]) -> Any:
    rate = tree.at(source, "optim_wrapper.optimizer.lr") or tree.at(source, "optimizer.lr")
    return tree.resolve(rate, source)


def _hint(name: str, choices: set[str], source: dict[str, Any]) -> str:
    if name in short_keys.NOT_TAKEN:
        return f"; in place of that key of mmengine's, set {short_keys.NOT_TAKEN[name]}"
    deeper = [key for key, _ in tree.walk(source, "") if key.endswith(f".{name}")]
    return f"; did you mean {deeper[0]}?" if deeper else tree.hint(name, choices)


def _class_names(source: dict[str, Any]) -> set[str]:
    classes = source.get("classes")
    return {str(name).casefold() for name in classes} if isinstance(classes, list) else set()


def _without(value: Any, names: set[str]) -> Any:
    """Takes classes that are no longer wanted out of every table and list that names them."""
    if isinstance(value, dict):
        return {k: _without(v, names) for k, v in value.items() if k.casefold() not in names}
    if isinstance(value, list):
        gone = [item for item in value if isinstance(item, str) and item.casefold() in names]
        return [_without(item, names) for item in value if item not in gone]
    return value
