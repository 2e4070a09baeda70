"""The training state of an older checkpoint, as a new one has it."""

from typing import Any

import torch


def upgrade_state(state: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """A copy of `state` that hooks may change. Version 1 leaves the settings to `optimizer`."""
    state = {k: v.copy() if k.endswith("state_dict") else v for k, v in state.items()}
    state.setdefault("sync_norms", True)  # runs always did, before it became a setting
    if "updates" not in (old := state["optimizer"]):
        return state
    parameters = [one for group in optimizer.param_groups for one in group["params"]]
    indices = [index for index, one in enumerate(parameters) if one.requires_grad]
    if "squares" in old:
        pairs = zip(old["means"], old["squares"], strict=True)
        moments = [dict(step=old["updates"].clone(), exp_avg=m, exp_avg_sq=s) for m, s in pairs]
    else:
        moments = [dict(momentum_buffer=mean) for mean in old["means"]]
    return state | {
        "optimizer": {
            "state": dict(zip(indices, moments, strict=True)),
            "param_groups": optimizer.state_dict()["param_groups"],
            "loss_scale": old["loss_scale"],
            "sums": [],
        },
        "param_schedulers": [],
        "runtime_info": {},
        "other_random_states": state.get("other_random_states", []),
    }
