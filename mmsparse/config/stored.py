"""The config that a run leaves behind: in its checkpoints, and as a file in its folder."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, fields
from itertools import count
from pathlib import Path
from pprint import pformat
from typing import Any

from mmsparse.config import schema, tree
from mmsparse.config.run_config import RunConfig, load_config
from mmsparse.utils.sealed import is_replaceable, write_sealed

# These can name code or files, and scoring needs none of them.
_NOT_TAKEN = {"custom_hooks", "default_hooks", "vis_backends", "visualizer", "load_from"}
_NOT_TAKEN |= {"optim_wrapper", "param_scheduler"}
# A resumed run may differ in these. Other shared values show in the sections that use them.
_FREE_ON_RESUME = {
    *("data_root", "val_dataset", "metric", "amp", "cuda_graph", "device", "workers"),
    *("log_interval", "checkpoint_interval", "keep_checkpoints", "val_interval"),
    *("vis_backends", "visualizer", "default_hooks", "custom_hooks"),
    *("custom_imports", "default_scope", "load_from", "init_cfg", "sync_norms"),
    *("max_voxels", "sequences", "bin_width", "image_size"),  # the samples are compared as well
}


def load_stored_config(
    checkpoint: Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> RunConfig:
    """The config in a checkpoint's contents. It is data: nothing that it names is imported."""
    whole = checkpoint["config"]
    stored = {key: value for key, value in whole.items() if key not in _NOT_TAKEN}
    unused = tree.references(whole) - tree.references(stored) - {f.name for f in fields(RunConfig)}
    stored = {key: value for key, value in stored.items() if key not in unused}
    schema.check_registered(tree.resolve(stored, whole), "")
    return load_config(stored, overrides)


def check_same_run(config: RunConfig, state: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Raises unless `config` may go on from `state`. Gives that, less any stale best score."""
    free = _FREE_ON_RESUME | (config.overridden & {"epochs"})
    # Only compared: loading it as a config would import whatever it names.
    defaults = {one.name: one.default for one in fields(RunConfig) if one.default is not MISSING}
    began = defaults | tree.resolve(state["config"], state["config"])
    for key, now, then in tree.differences(config.resolved(), began):
        names = set(key.split("."))
        if not free & names:
            raise ValueError(
                f"cannot resume: the run began with {key}={then}, not {now}; its own config is "
                f"the config.py in {folder}"
            )
        if names & {"val_dataset", "metric", "save_best"} and "data_root" not in names:
            info = state.get("runtime_info", {}).items()
            state = state | {"runtime_info": {k: v for k, v in info if not k.startswith("best_")}}
    return state


def write_config(folder: Path, config: RunConfig) -> Path:
    """Writes the file that repeats a run with no overrides, and gives its path.

    That is config.py, unless the one there is the user's own or has been edited: then config_2.py.
    """
    values = _spelled(config.source)
    lines = [f"{key} = {pformat(value, sort_dicts=False)}\n" for key, value in values.items()]
    # Only text holds a double brace, and mmengine would substitute it.
    text, usual = "".join(lines).replace("{{", r"\x7b\x7b"), folder / "config.py"
    if usual.exists() and usual.read_bytes() == text.encode():
        return usual
    paths = (folder / f"config_{number}.py" if number > 1 else usual for number in count(1))
    path = next(path for path in paths if is_replaceable(path, "train"))
    write_sealed(path, text, "train")
    return path


class _NotFinite(float):
    def __repr__(self) -> str:
        return f"float('{float(self)}')"


def _spelled(value: Any) -> Any:
    """Python prints `inf` and `nan`, but cannot read them."""
    if isinstance(value, dict):
        return {key: _spelled(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spelled(item) for item in value]
    return _NotFinite(value) if isinstance(value, float) and not math.isfinite(value) else value
