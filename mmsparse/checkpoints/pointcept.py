"""Loading Pointcept's checkpoints of Point Transformer V3: "PT-v3m1" in "DefaultSegmentorV2"."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.logging import print_log
from torch import Tensor
from torch.nn import functional as F

from mmsparse.checkpoints import pointcept_config
from mmsparse.checkpoints.contents import entry, renamed, some_keys, tensors_in
from mmsparse.checkpoints.foreign import has_foreign_key, load_foreign_checkpoint
from mmsparse.config.run_config import RunConfig, load_config
from mmsparse.utils.files import StrPath

# What a model needs to compute as theirs does, whatever its widths.
SETTINGS = {"model.backbone.variant": "pointcept", "model.rounding": "floor"}

_THEIR_KEY = re.compile(r"(\w+\.)*enc\.enc0\.block0\.")
_STEM = "backbone.stem.weight"
# Our names of parameters, and theirs. Their decoder's levels count from the finest.
_RENAMED = [
    (r"^decode_head\.conv_seg\.", "seg_head."),
    (r"\.stem\.", ".embedding.stem.conv."),
    (r"\.stem_norm\.", ".embedding.stem.norm."),
    (r"\.encoder\.(\d+)\.(\d+)\.", r".enc.enc\1.block\2."),
    (r"\.decoder\.(\d+)\.(\d+)\.", r".dec.dec\1.block\2."),
    (r"\.down\.(\d+)\.linear\.", r".enc.enc\1.down.proj."),
    (r"\.down\.(\d+)\.norm\.", r".enc.enc\1.down.norm.0."),
    (r"\.up\.(\d+)\.linear\.", r".dec.dec\1.up.proj.0."),
    (r"\.up\.(\d+)\.norm\.", r".dec.dec\1.up.proj.1."),
    (r"\.skip\.(\d+)\.linear\.", r".dec.dec\1.up.proj_skip.0."),
    (r"\.skip\.(\d+)\.norm\.", r".dec.dec\1.up.proj_skip.1."),
    (r"(?<=\d)\.conv\.", ".cpe.0."),
    (r"\.position\.0\.", ".cpe.1."),
    (r"\.position\.1\.", ".cpe.2."),
    (r"\.transformer\.norm\.", ".norm1.0."),
    (r"\.transformer\.attention\.bias_table", ".attn.rpe.rpe_table"),
    (r"\.transformer\.attention\.", ".attn."),
    (r"\.transformer\.mlp\.0\.", ".norm2.0."),
    (r"\.transformer\.mlp\.1\.", ".mlp.0.fc1."),
    (r"\.transformer\.mlp\.3\.", ".mlp.0.fc2."),
]
# Keys that give another of their models away, and keys that only such a model lacks.
_REFUSED_WITH = {
    r"\.embedding\.stem\.linear\.": "PT-v3m2 (Sonata) or PT-v3m3 (Utonia)",
    r"\.norm\d?\.(0\.)?norm\.|^embedding_table\.": "Point Prompt Training (PPT, pdnorm)",
    r"\.lora_[AB]\.": "a model with LoRA adapters",
}
_REFUSED_WITHOUT = {
    r"^seg_head\.weight": "a model other than DefaultSegmentorV2, since it has no seg_head",
    r"^backbone\.enc\.enc0\.block0\.attn\.": "LitePT, or another backbone than PT-v3m1",
    r"^backbone\.dec\.": "an encoder without a decoder (enc_mode)",
    r"\.attn\.qkv\.bias": "a model with qkv_bias=False",
}


def is_pointcept_checkpoint(path: StrPath) -> bool:
    """Whether the file names its weights as Pointcept's transformers do, and is not one of ours."""
    return has_foreign_key(path, _THEIR_KEY)


def config_for_pointcept(config: RunConfig, path: StrPath) -> RunConfig:
    """`config` with the `SETTINGS` that the checkpoint at `path` needs."""
    backbone = config.model.get("backbone") or {}
    if not str(backbone.get("type")).endswith("PointTransformerV3"):
        raise ValueError(
            f"{path} is a Point Transformer of Pointcept's, and the config's backbone is "
            f"{backbone.get('type')}: give one with a PointTransformerV3"
        )
    return load_config(config.source, SETTINGS)


def load_pointcept_weights(model: Any, path: StrPath) -> str:
    """Gives the segmentor `model`, built with `SETTINGS`, the file's weights. No code in it is run.

    Another kind of model is a ValueError, and changes nothing. So is a key that is missing, left
    over or of the wrong shape, and a setting that differs in the config saved beside the file.

    Returns:
        The name of the type that it was trained in, or "float32" if that is not known.
    """
    path = Path(path).expanduser()
    contents = load_foreign_checkpoint(path)
    weights = tensors_in(entry(contents, "state_dict") or contents, "module.")
    _refuse_other_models(path, weights)
    theirs = pointcept_config.find(path)
    try:
        labels = list(range(len(model.classes)))
        if theirs is not None:
            pointcept_config.check(model, theirs)
            labels = pointcept_config.their_labels(model.classes, theirs)
        state = _convert(model, weights, labels, theirs and pointcept_config.reads_xyz(theirs))
    except ValueError as error:
        raise ValueError(f"{path} does not fit the config: {error}") from error
    model.load_state_dict(state)
    print_log(pointcept_config.summary(model, theirs), "current")
    if theirs is None or theirs.values.get("enable_amp") is not True:
        return "float32"
    return "bfloat16" if theirs.values.get("amp_dtype") == "bfloat16" else "float16"


def _refuse_other_models(path: Path, weights: Mapping[str, Tensor]) -> None:
    def has(pattern: str) -> bool:
        return any(re.search(pattern, key) for key in weights)

    kinds = [kind for pattern, kind in _REFUSED_WITH.items() if has(pattern)]
    kinds += [kind for pattern, kind in _REFUSED_WITHOUT.items() if not has(pattern)]
    if kinds:
        raise ValueError(
            f"{path} is from {kinds[0]}. Of Pointcept's models, only PT-v3m1 in DefaultSegmentorV2"
            " can be read"
        )


def _their_name(key: str, levels: int) -> str:
    key = re.sub(r"(?<=\.down\.)\d+", lambda found: str(int(found[0]) + 1), key)
    key = re.sub(
        r"(\.(?:up|skip|decoder)\.)(\d+)",
        lambda found: f"{found[1]}{levels - 2 - int(found[2])}",
        key,
    )
    return renamed(key, _RENAMED)


def _convert(
    model: Any, weights: Mapping[str, Tensor], labels: list[int], reads_xyz: bool | None
) -> dict[str, Tensor]:
    wanted = model.state_dict()
    shapes = {key: tuple(tensor.shape) for key, tensor in wanted.items()}  # as they store them
    # Their linear layers before a batch norm have a bias, which goes into the norm's mean.
    biases = [key.replace(".weight", ".bias") for key in wanted if key.endswith(".linear.weight")]
    shapes |= {key: shapes[key.replace(".linear.", ".norm.")] for key in biases}
    tables = [key for key in wanted if key.endswith(".bias_table")]
    shapes |= {key: tuple(wanted[key].flatten(0, 1).shape) for key in tables}

    names = {key: _their_name(key, len(model.backbone.encoder)) for key in shapes}
    if missing := [name for name in names.values() if name not in weights]:
        raise ValueError(f"it lacks {some_keys(missing)}")
    # A loss with class weights stores them.
    spare = [name for name in weights.keys() - names.values() if not name.startswith("criteria.")]
    if spare:
        hint = "; set model.backbone.position_bias=True" * any(".rpe." in name for name in spare)
        raise ValueError(f"the model has no place for {some_keys(sorted(spare))}{hint}")
    state = {key: weights[name] for key, name in names.items()}

    if reads_xyz is None:
        reads_xyz = state[_STEM].shape[-1:] != (model.in_channels - 3,)
    if not reads_xyz:
        shapes[_STEM] = (*shapes[_STEM][:-1], model.in_channels - 3)
    hints = {
        _STEM: f"; model.in_channels must count {'its' if reads_xyz else 'x, y, z and its'} inputs",
        "decode_head.conv_seg.weight": "; the config must have its classes",
    }
    for key, shape in shapes.items():
        if (found := tuple(state[key].shape)) != shape:
            raise ValueError(f"{names[key]} is {found}, not {shape}{hints.get(key, '')}")

    for key in biases:
        mean = key.replace(".linear.bias", ".norm.running_mean")
        state[mean] = state[mean] - state.pop(key)
    state |= {key: state[key].reshape_as(wanted[key]) for key in tables}
    state |= {key: state[key][labels] for key in state if key.startswith("decode_head.")}
    state[_STEM] = state[_STEM] if reads_xyz else F.pad(state[_STEM], (3, 0))
    return state
