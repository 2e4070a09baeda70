"""Which modules may run on inputs with spare rows, and be replayed without being called."""

import logging

from torch import nn
from torch.nn.modules import module as torch_module

# torch's classes cannot declare anything, so they are listed, by exact type.
_CONTAINERS = frozenset({nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity})
_ELEMENTWISE = frozenset(
    {nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Sigmoid, nn.Tanh}
)
_ON_DENSE_MAPS = frozenset(
    {nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d, nn.MaxPool2d, nn.AvgPool2d, nn.ZeroPad2d}
)
_ALWAYS_SAFE = _CONTAINERS | _ELEMENTWISE | _ON_DENSE_MAPS
# Their results go row by row, but their weights' gradients are sums over all rows.
_WITH_WEIGHTS = frozenset({nn.Linear, nn.LayerNorm, nn.PReLU})
_ROW_NORMS = frozenset({nn.BatchNorm1d, nn.SyncBatchNorm})
_UNSHIELDED = "and no module above it names it in shields_from_spare_rows"


def unwatched(module: nn.Module) -> bool:
    """Whether no hook watches calls of `module`, and its `forward` has not been replaced."""
    state = module.__dict__
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def graph_obstacle(model: nn.Module, gradients: bool = True) -> str | None:
    """Why `model`, in the mode that it is in, cannot be replayed as a CUDA graph.

    Args:
        model: Any module. If it has a `padding`, training needs that to be other than None.
        gradients: Whether the graph is to hold the backward pass too.

    Returns:
        A phrase for the log, with the path and class of the first module that is in the way and
        the reason. None if there is no such module.
    """
    shielded: set[str] = set()
    for path, module in model.named_modules(remove_duplicate=False):
        reason = _fault(module, path in shielded, gradients)
        if reason is not None:
            return f"{describe(path, module)} {reason}"
        names = getattr(module, "shields_from_spare_rows", ())
        shielded.update(f"{path}.{name}" if path else name for name in names)
    if gradients and getattr(model, "padding", ()) is None:
        return f"{describe('', model)} states no padding for its inputs"
    return None


class EagerLog:
    """Says once, for each reason, why a model is not replayed."""

    def __init__(self) -> None:
        self._named: set[str] = set()

    def name(self, reason: str) -> None:
        """Logs `reason`, a phrase as from `graph_obstacle`, unless that was done before."""
        if reason not in self._named:
            self._named.add(reason)
            logging.getLogger(__package__).warning("running without a CUDA graph: %s", reason)


def describe(path: str, module: nn.Module) -> str:
    """How the log names the `module` that lies at `path` in a model."""
    return f"{path or 'the model'} ({type(module).__name__})"


def _fault(module: nn.Module, shielded: bool, gradients: bool) -> str | None:
    kind = type(module)
    weights = [one for one in module.parameters(recurse=False) if gradients and one.requires_grad]
    if not unwatched(module):
        return "has a hook or a replaced forward, which a replay would not call"
    if any(one._backward_hooks or one._post_accumulate_grad_hooks for one in weights):
        return "has a hook on a parameter, which a replay would not call"
    if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training:
        if module.momentum is None:
            return "has a momentum of None, whose average changes its rate at every step"
        if hasattr(module, "process_group"):
            return "shares its statistics with other processes"
    declared = vars(kind).get("ignores_spare_rows")
    if declared is True or kind in _ALWAYS_SAFE:
        return None
    if declared == "in inference":
        return "ignores spare rows only in inference" if gradients else None
    if kind is nn.Dropout:
        return "would draw other random numbers" if module.training and module.p else None
    if kind in (nn.Softmax, nn.LogSoftmax):
        return None if module.dim == 1 else "may mix rows, since its dim is not 1"
    if kind not in _WITH_WEIGHTS | _ROW_NORMS:
        return "does not declare ignores_spare_rows = True"
    if shielded:
        return None
    if kind in _ROW_NORMS and (module.training or module.running_var is None):
        return f"would count spare rows in its statistics, {_UNSHIELDED}"
    return f"would add spare rows to its gradients, {_UNSHIELDED}" if weights else None
