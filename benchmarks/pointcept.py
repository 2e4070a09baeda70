"""Pointcept's own Point Transformer V3, from the checkout that MMSPARSE_POINTCEPT names.

It runs on torch and a library with spconv's API. Plain torch stands in for its other needs.
"""

import importlib
import os
import sys
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

VARIABLE = "MMSPARSE_POINTCEPT"


def checkout() -> Path | None:
    return Path(os.environ[VARIABLE]).expanduser() if os.environ.get(VARIABLE) else None


def segmentor_class(folder: Path, spconv: ModuleType) -> Any:
    """Its `DefaultSegmentorV2`, which can build a "PT-v3m1" on `spconv`, as `spconv.pytorch`."""
    if not (folder / "pointcept/models/point_transformer_v3").is_dir():
        raise FileNotFoundError(f"{VARIABLE} names {folder}, which is no checkout of Pointcept")
    attributes: dict[str, dict[str, Any]] = {
        # Packages without their __init__.py, which would import every other model.
        "pointcept": {"__path__": [str(folder / "pointcept")]},
        "pointcept.models": {"__path__": [str(folder / "pointcept/models")]},
        "pointcept.models.point_transformer_v3": {
            "__path__": [str(folder / "pointcept/models/point_transformer_v3")]
        },
        "pointcept.models.point_prompt_training": {"PDNorm": None},
        "pointcept.models.losses": {"build_criteria": lambda _: None},
        "pointcept.engines.hooks": {"HookBase": type("HookBase", (), {})},
        "peft": {"LoraConfig": None, "get_peft_model": None},
        "torch_cluster": {},
        "spconv": {"pytorch": spconv},
        "timm.layers": {"DropPath": _DropPath},
        "torch_scatter": {"segment_csr": _segment_csr},
        "flash_attn": {"flash_attn_varlen_qkvpacked_func": _packed_attention},
    }
    modules = {name: ModuleType(name) for name in attributes}
    for name, module in modules.items():
        vars(module).update(attributes[name])
    modules["spconv.pytorch"] = spconv
    displaced = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        importlib.import_module("pointcept.models.point_transformer_v3.point_transformer_v3m1_base")
        return importlib.import_module("pointcept.models.default").DefaultSegmentorV2
    finally:
        for name in [
            name for name in sys.modules if name in modules or name.startswith("pointcept.")
        ]:
            del sys.modules[name]
        sys.modules.update(displaced)


class _DropPath(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.keep = 1 - rate

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        return x * x.new_empty(len(x), 1).bernoulli_(self.keep).div_(self.keep)


def _segment_csr(rows: Tensor, starts: Tensor, reduce: str) -> Tensor:
    return torch.segment_reduce(rows, reduce, offsets=starts, unsafe=True)


def _packed_attention(
    qkv: Tensor, starts: Tensor, max_seqlen: int, dropout_p: float, softmax_scale: float
) -> Tensor:
    """(N, heads, width) of `qkv` (N, 3, heads, width), within the runs between `starts`."""
    if qkv.is_cuda:
        q, k, v = qkv.unbind(1)
        return torch.ops.aten._flash_attention_forward(
            q, k, v, starts, starts, max_seqlen, max_seqlen, dropout_p, False, False,
            scale=softmax_scale,
        )[0]  # fmt: skip
    runs = (qkv[start:end].float().permute(1, 2, 0, 3) for start, end in pairwise(starts.tolist()))
    results = [F.scaled_dot_product_attention(q, k, v, scale=softmax_scale) for q, k, v in runs]
    return torch.cat(results, 1).transpose(0, 1).to(qkv.dtype)
