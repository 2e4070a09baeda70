"""Optimizers with gradient clipping and loss scaling, in a dozen calls that never sync."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from mmengine.registry import Registry
from torch import Tensor

from mmsparse.utils.checks import check_numbers

OPTIMIZERS = Registry("optimizer", scope="mmsparse")

FIRST_LOSS_SCALE = 2.0**12
STEPS_TO_DOUBLE_SCALE = 500


class Gradients(NamedTuple):
    values: list[Tensor]
    divisor: Tensor  # undoes the loss scale, and clips
    skipped: Tensor  # 1 if any value is not finite
    norm: Tensor  # without the loss scale, before clipping


class _Optimizer(ABC):
    """Calls torch's fused kernels itself: the bookkeeping of Optimizer, GradScaler and
    clip_grad_norm_ takes the host longer than the device takes over the update. Unscaling and
    clipping are one divisor inside those kernels. Gradients that are not finite skip the step.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        scale_loss: bool,
        lr: float,
        weight_decay: float,
        clip_norm: float | None,
        moments: Sequence[str],
    ) -> None:
        if lr < 0 or weight_decay < 0:
            raise ValueError("lr and weight_decay must be at least 0")
        if clip_norm is not None and not clip_norm > 0:
            raise ValueError(f"clip_norm must be positive or None, not {clip_norm}")
        self.lr, self.weight_decay = lr, weight_decay
        self.clip_norm, self.scale_loss = clip_norm or math.inf, scale_loss
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._moments = {name: list(map(torch.zeros_like, self.parameters)) for name in moments}
        device = self.parameters[0].device
        self.updates = torch.zeros((), device=device)
        self.loss_scale = torch.full((), FIRST_LOSS_SCALE if scale_loss else 1.0, device=device)
        self._steps_at_scale = torch.zeros((), dtype=torch.int32, device=device)

    def gradients(self, loss: Tensor) -> Gradients:
        """The half of a step that needs no rate, and so can be captured in a CUDA graph."""
        for parameter in self.parameters:
            parameter.grad = None
        # Handing the graph to autograd's device thread only adds a wait.
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward(self.loss_scale)
        with torch.no_grad():
            grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads))).float()
            taken = norm < math.inf
            skipped = (~taken).float()
            self.updates += taken
            divisor = torch.maximum(self.loss_scale, norm / self.clip_norm)
            norm /= self.loss_scale
            if self.scale_loss:
                torch._amp_update_scale_(
                    self.loss_scale, self._steps_at_scale, skipped, 2.0, 0.5, STEPS_TO_DOUBLE_SCALE
                )
        return Gradients(grads, divisor, skipped, norm)

    @abstractmethod
    def update(self, gradients: Gradients, lr: float, beta: float) -> None:
        """The other half, with this learning rate and first beta, or momentum."""

    def state_dict(self) -> dict[str, Any]:
        return {
            **self._moments,
            "updates": self.updates,
            "loss_scale": [self.loss_scale, self._steps_at_scale] if self.scale_loss else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates.copy_(state["updates"])
        for name, tensors in self._moments.items():
            for tensor, value in zip(tensors, state[name], strict=True):
                tensor.copy_(value)
        if self.scale_loss and state["loss_scale"]:  # a run may move between CPU and GPU
            self.loss_scale.copy_(state["loss_scale"][0])
            self._steps_at_scale.copy_(state["loss_scale"][1])


@OPTIMIZERS.register_module()
class AdamW(_Optimizer):
    """The update of `torch.optim.AdamW`, after clipping gradients to a norm of `clip_norm`."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        scale_loss: bool,
        lr: float,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        clip_norm: float | None = None,
    ) -> None:
        self.betas = check_numbers("betas", betas, 2)
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas must lie in [0, 1), not {betas}")
        if eps <= 0:
            raise ValueError(f"eps must be positive, not {eps}")
        self.eps = eps
        super().__init__(parameters, scale_loss, lr, weight_decay, clip_norm, ("means", "squares"))

    @torch.no_grad()
    def update(self, gradients: Gradients, lr: float, beta: float) -> None:
        torch._fused_adamw_(
            self.parameters,
            gradients.values,
            self._moments["means"],
            self._moments["squares"],
            [],
            [self.updates] * len(self.parameters),
            lr=lr,
            beta1=beta,
            beta2=self.betas[1],
            weight_decay=self.weight_decay,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=gradients.divisor,
            found_inf=gradients.skipped,
        )


@OPTIMIZERS.register_module()
class SGD(_Optimizer):
    """The update of `torch.optim.SGD`, after clipping gradients to a norm of `clip_norm`."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        scale_loss: bool,
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
    ) -> None:
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must lie in [0, 1), not {momentum}")
        self.betas = (momentum,)
        super().__init__(parameters, scale_loss, lr, weight_decay, clip_norm, ("means",))

    @torch.no_grad()
    def update(self, gradients: Gradients, lr: float, beta: float) -> None:
        torch._fused_sgd_(
            self.parameters,
            gradients.values,
            self._moments["means"] if beta else [],
            weight_decay=self.weight_decay,
            momentum=beta,
            lr=lr,
            dampening=0.0,
            nesterov=False,
            maximize=False,
            is_first_step=False,  # from zeros, the first step is like any other
            grad_scale=gradients.divisor,
            found_inf=gradients.skipped,
        )
