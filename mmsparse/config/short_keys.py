"""The one place where our short keys become mmengine's."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from mmsparse.config import schema, tree
from mmsparse.registry import METRICS, OPTIM_WRAPPERS, OPTIMIZERS
from mmsparse.utils.checks import check_count

if TYPE_CHECKING:
    from mmsparse.config.run_config import RunConfig

Section = dict[str, Any]

# Each short key, and the key of mmengine's that replaces it.
REPLACED_BY = (
    ("optimizer", "optim_wrapper.optimizer"),
    ("schedule", "param_scheduler"),
    ("log_interval", "default_hooks.logger.interval"),
    ("checkpoint_interval", "default_hooks.checkpoint.interval"),
    ("checkpoint_interval", "default_hooks.checkpoint.by_epoch"),
    ("keep_checkpoints", "default_hooks.checkpoint.max_keep_ckpts"),
)
# Where a rate can be set, as `stated_keys` names it.
RATES = ("optim_wrapper.lr", "optimizer.lr", "param_scheduler.eta_max")
# Keys of mmengine's that only short ones, or options of the command, can say.
NOT_TAKEN = {
    "train_cfg": "epochs and val_interval",
    "train_dataloader": "train_dataset, batch_size and workers",
    "val_dataloader": "val_dataset",
    "val_evaluator": "metric",
    "randomness": "seed",
    "sync_bn": "sync_norms",
    "resume": "--resume",
    "work_dir": "--work-dir",
}
_PARAMWISE_KEYS = {"custom_keys", "bypass_duplicate", "bias_lr_mult", "dcn_offset_lr_mult"}
_PARAMWISE_KEYS |= {f"{kind}_decay_mult" for kind in ("bias", "norm", "dwconv", "flat")}
_HOOK_TYPES = {
    "runtime_info": "RuntimeInfoHook",
    "timer": "IterTimerHook",
    "sampler_seed": "DistSamplerSeedHook",
    "logger": "LoggerHook",
    "param_scheduler": "ParamSchedulerHook",
    "checkpoint": "CheckpointHook",
}


def check(config: "RunConfig") -> None:
    """Raises where mmengine's keys are wrong, also where it would pass over them in silence."""
    for name in ("optim_wrapper", "default_hooks", "auto_scale_lr", "visualizer"):
        if not isinstance(getattr(config, name), dict | None):
            raise ValueError(f"{name} must be a dict, not {getattr(config, name)!r}")
    _check_keys("visualizer", config.visualizer, {"type", "name", "vis_backends"})
    if config.auto_scale_lr is not None:
        _check_keys("auto_scale_lr", config.auto_scale_lr, {"enable", "base_batch_size"})
        check_count("auto_scale_lr.base_batch_size", config.auto_scale_lr.get("base_batch_size"), 1)
    schema.check_section("vis_backends", _backends(config))
    schema.check_section("custom_hooks", _as_list(config.custom_hooks))
    schema.check_section("param_scheduler", _as_list(config.param_scheduler))
    if not all(isinstance(hook, dict | None) for hook in (config.default_hooks or {}).values()):
        raise ValueError("each of default_hooks must be a dict, or None to remove it")
    for name, hook in _default_hooks(config).items() if config.default_hooks else ():
        schema.check_section("default_hooks", hook, f"default_hooks.{name}")

    wrapper = config.optim_wrapper or {}
    if "optimizer" in wrapper:
        schema.check_section("optimizer", wrapper["optimizer"], "optim_wrapper.optimizer")
    if "constructor" not in wrapper:
        _check_keys("optim_wrapper.paramwise_cfg", wrapper.get("paramwise_cfg"), _PARAMWISE_KEYS)
        for name, rule in (tree.at(wrapper, "paramwise_cfg.custom_keys") or {}).items():
            key = f"optim_wrapper.paramwise_cfg.custom_keys.{name}"
            _check_keys(key, rule, {"lr_mult", "decay_mult", *_optimizer_arguments(config)})
    clip_keys = {"type", "max_norm", "norm_type", "clip_value"}
    _check_keys("optim_wrapper.clip_grad", wrapper.get("clip_grad"), clip_keys)
    if wrapper.get("dtype") not in (None, "float16", "bfloat16"):
        raise ValueError(f"optim_wrapper.dtype must be float16 or bfloat16, not {wrapper['dtype']}")
    if "dtype" in wrapper and wrapper.get("type") != "AmpOptimWrapper":
        raise ValueError("optim_wrapper.dtype needs type='AmpOptimWrapper'")


def _check_keys(name: str, section: Any, known: set[str]) -> None:
    for key in set(section or ()) - known:
        raise ValueError(f"unknown key {name}.{key}{tree.hint(key, known)}")


def _optimizer_arguments(config: "RunConfig") -> list[str]:
    """A rule may set any of these for its parameters."""
    optimizer = (config.optim_wrapper or {}).get("optimizer") or config.optimizer
    return (
        list(inspect.signature(OPTIMIZERS.find(optimizer["type"])).parameters) if optimizer else []
    )


def _as_list(sections: Any) -> list[Section]:
    return sections if isinstance(sections, list) else [sections] if sections else []


def expand(config: "RunConfig", saves: bool = True) -> dict[str, Any]:
    """Every key of `config`, with mmengine's filled in. A run that `saves` also logs."""
    hooks = _default_hooks(config)
    if not saves:
        hooks = {name: hook for name, hook in hooks.items() if name not in ("logger", "checkpoint")}
    wrapper, scaling = _optim_wrapper(config), config.auto_scale_lr
    if scaling:  # the batch of an update is that of all the steps which it sums
        batch = scaling["base_batch_size"] / wrapper.get("accumulative_counts", 1)
        scaling = {"enable": scaling.get("enable", True), "base_batch_size": batch}
    return config.resolved() | {
        "optim_wrapper": wrapper,
        "auto_scale_lr": scaling,
        "param_scheduler": _as_list(config.param_scheduler or config.schedule),
        "default_hooks": hooks,
        "custom_hooks": _as_list(config.custom_hooks),
        "vis_backends": _backends(config),
    }


def expand_for_testing(config: "RunConfig") -> dict[str, Any]:
    """The same for `test`, which keeps the hooks that do not need a training loop."""
    hooks = _default_hooks(config)
    training = ("logger", "checkpoint", "param_scheduler")
    return config.resolved() | {
        "default_hooks": {name: hook for name, hook in hooks.items() if name not in training},
        "custom_hooks": [
            h for h in _as_list(config.custom_hooks) if h["type"] != "EarlyStoppingHook"
        ],
    }


def _optim_wrapper(config: "RunConfig") -> Section:
    wrapper = dict(config.optim_wrapper or {})
    if "optimizer" in wrapper:
        optimizer = dict(wrapper["optimizer"])
    elif config.optimizer is not None:
        optimizer = {"momentum": 0.9} if config.optimizer["type"] == "SGD" else {}
        optimizer |= config.optimizer
        if (most := optimizer.pop("clip_norm", None)) is not None:
            if not (isinstance(most, int | float) and most > 0):
                raise ValueError(f"optimizer: clip_norm must be positive or None, not {most}")
            wrapper.setdefault("clip_grad", {"max_norm": most})
    else:
        raise ValueError("the config has no optimizer")
    kind = OPTIMIZERS.find(optimizer["type"])
    unfusable = any(optimizer.get(key) for key in ("foreach", "dampening", "differentiable"))
    if kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD) and not unfusable:
        optimizer.setdefault("fused", True)  # one kernel, which also unscales, clips and skips
    if "betas" in optimizer:
        optimizer["betas"] = tuple(map(float, optimizer["betas"]))
    # `paramwise_cfg` multiplies these, so it needs them stated.
    for name, parameter in inspect.signature(kind).parameters.items():
        if name in ("lr", "weight_decay") and parameter.default is not parameter.empty:
            optimizer.setdefault(name, parameter.default)

    name = wrapper.get("type", "OptimWrapper").replace("AmpOptimWrapper", "OptimWrapper")
    wrapper.pop("dtype", None)  # `RunConfig.amp_dtype` reads it
    scale = wrapper.pop("loss_scale", "dynamic")
    if config.amp_dtype(config.torch_device()) == torch.float16:
        wrapper["loss_scale"] = scale
    return wrapper | {"type": OPTIM_WRAPPERS.find(name), "optimizer": optimizer | {"type": kind}}


def _default_hooks(config: "RunConfig") -> dict[str, Section]:
    given = config.default_hooks or {}
    checkpoint, stated = _best(config, given), given.get("checkpoint") or {}
    if "keep_checkpoints" in config.source or "interval" not in stated:  # mmengine keeps them all
        checkpoint["max_keep_ckpts"] = config.keep_checkpoints
    # In mmengine a stated interval counts epochs, unless `by_epoch` is False.
    if not {"interval", "by_epoch"} & set(stated):
        checkpoint |= {"by_epoch": False, "filename_tmpl": "step_{:06}.pth"}
    by_epoch = (checkpoint | stated).get("by_epoch", True)
    hooks: dict[str, Any] = {
        "runtime_info": {},
        "logger": {"interval": config.log_interval},
        "param_scheduler": {},
        "checkpoint": checkpoint | {"interval": 1 if by_epoch else config.checkpoint_interval},
    }
    for name, hook in given.items():
        other_type = hook and hook.get("type") not in (None, _HOOK_TYPES.get(name))
        hooks[name] = hook if hook is None or other_type else hooks.get(name, {}) | hook
    return {k: {"type": _HOOK_TYPES.get(k)} | hook for k, hook in hooks.items() if hook is not None}


def _best(config: "RunConfig", hooks: Mapping[str, Any]) -> Section:
    """By default, and for "auto", the best checkpoint is by the first metric's main score."""
    stated = hooks.get("checkpoint") or {}
    first = next(iter(_as_list(config.metric)), {})
    main = first and config.val_dataset and getattr(METRICS.find(first["type"]), "main_score", None)
    rule = {"greater_keys": ["AP", "NDS", "IoU", "acc", "recall", "precision", "top"]}
    if not main or stated.get("save_best", "auto") != "auto":
        return rule
    prefix = f"{first['prefix']}/" if first.get("prefix") else ""
    return {"save_best": prefix + main, "rule": "greater"}


def _backends(config: "RunConfig") -> list[Section]:
    """mmengine configs name them at the top, in `visualizer`, or in both."""
    return _as_list((config.visualizer or {}).get("vis_backends") or config.vis_backends)
