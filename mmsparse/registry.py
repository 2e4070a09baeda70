"""The registries that configs name things in, scope `mmsparse`. Most are children of mmengine's."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import mmengine.registry as root
from mmengine.registry import DefaultScope, Registry
from torch.nn import Module

from . import nn, ops

SCOPE = "mmsparse"


class ScopedRegistry(Registry):
    """Builds from the registry of the `default_scope` first, then from its own and mmengine's.

    mmengine would look in the first alone, so that our models could not build their parts.
    """

    def __init__(self, parent: Registry, location: str = "mmsparse.engine") -> None:
        super().__init__(parent.name, parent=parent, scope=SCOPE, locations=[location])

    def find(self, key: str) -> Any:
        """The class that a config means by `key`. mmengine calls `get` for "mmsparse.Name"."""
        scope = DefaultScope.get_current_instance()
        other = scope and self._get_root_registry()._search_child(scope.scope_name)
        if other not in (None, self, self.parent):
            other.import_from_location()
            if key in other.module_dict:
                return other.module_dict[key]
        return self.get(key)

    def build(self, cfg: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(cfg, dict) and isinstance(cfg.get("type"), str) and "_scope_" not in cfg:
            cfg = {**cfg, "type": self.find(cfg["type"]) or cfg["type"]}
        return super().build(cfg, *args, **kwargs)

    def switch_scope_and_registry(self, scope: str | None) -> AbstractContextManager[Registry]:
        return nullcontext(self) if scope is None else super().switch_scope_and_registry(scope)


def default_scope(name: str | None) -> AbstractContextManager[None]:
    """Makes `name` mmengine's default scope within a block. None keeps the present one."""
    if name not in (None, "mmengine"):
        try:
            import_module(f"{name}.registry")
        except ModuleNotFoundError as error:
            raise ValueError(
                f"default_scope: {error}. Name a package that has a registry.py, or remove the key"
            ) from error
    return DefaultScope.overwrite_default_scope(name)


MODELS = ScopedRegistry(root.MODELS, "mmsparse.models")
TASK_UTILS = ScopedRegistry(root.TASK_UTILS, "mmsparse.models")  # assigners, samplers, coders
DATASETS = ScopedRegistry(root.DATASETS, "mmsparse.datasets")
TRANSFORMS = ScopedRegistry(root.TRANSFORMS, "mmsparse.datasets")
METRICS = ScopedRegistry(root.METRICS, "mmsparse.evaluation")
HOOKS = ScopedRegistry(root.HOOKS)
OPTIMIZERS = ScopedRegistry(root.OPTIMIZERS)
OPTIM_WRAPPERS = ScopedRegistry(root.OPTIM_WRAPPERS)
OPTIM_WRAPPER_CONSTRUCTORS = ScopedRegistry(root.OPTIM_WRAPPER_CONSTRUCTORS)
PARAM_SCHEDULERS = ScopedRegistry(root.PARAM_SCHEDULERS)
VISBACKENDS = ScopedRegistry(root.VISBACKENDS)
WEIGHT_INITIALIZERS = ScopedRegistry(root.WEIGHT_INITIALIZERS, "mmsparse.checkpoints.transfer")
TRACKERS = Registry("tracker", scope=SCOPE, locations=["mmsparse.tracking"])
OPS = Registry("op", scope=SCOPE, locations=["mmsparse.ops"])

# Filled from here, so that ops and layers can be used without importing mmengine.
for _name in ops.__all__:
    OPS.register_module(_name, module=getattr(ops, _name))
for _package in (ops, nn):
    for _name in _package.__all__:
        _found = getattr(_package, _name)
        if inspect.isclass(_found) and issubclass(_found, Module):
            MODELS.register_module(_name, module=_found)
