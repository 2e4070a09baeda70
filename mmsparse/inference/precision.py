"""Which type a trained model computes in."""

from collections.abc import Mapping
from typing import Any

import torch

from mmsparse.config.run_config import amp_type

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

DTypeName = str | torch.dtype | None


def trained_dtype(settings: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> torch.dtype:
    """That of the config's `settings`, unless the `checkpoint` is known to be from other work."""
    if "cuda" not in checkpoint.get("random_state", ["cuda"]):
        return torch.float32
    if (stated := DTYPES.get(str(checkpoint.get("dtype")))) is not None:
        return stated
    return amp_type(settings.get("amp", False), settings.get("optim_wrapper")) or torch.float32


def choose_dtype(
    asked: DTypeName, device: torch.device, usual: torch.dtype = torch.float32
) -> torch.dtype:
    """The type that was `asked` for, or else the `usual` one if `device` has it, or float32."""
    able = [torch.float32]
    if device.type == "cuda":
        able += [
            torch.float16,
            *[torch.bfloat16] * (torch.cuda.get_device_capability(device)[0] >= 8),
        ]
    if asked is None:
        return usual if usual in able else torch.float32
    dtype = DTYPES.get(str(asked).removeprefix("torch."))
    if dtype is None:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {asked!r}")
    if dtype not in able:
        names = " or ".join(name for name, one in DTYPES.items() if one in able)
        raise ValueError(f"dtype is {asked}, but on {device} a model computes in {names}")
    return dtype
