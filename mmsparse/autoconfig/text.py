"""The parts of a config's text that both tasks have."""

import copy
import keyword
import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmsparse.autoconfig.architectures import Choice
from mmsparse.autoconfig.survey import Survey
from mmsparse.config import tree
from mmsparse.datasets.base import LidarDataset
from mmsparse.datasets.folder import FolderDataset

_LINE = 100  # characters
_SHARED = ("classes", "point_range", "voxel_size")  # set at the top of the config
_ROUND = (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10)


@dataclass(frozen=True)
class Proposal:
    text: str  # of the config
    report: str  # for the user
    preview: dict[str, Any]  # arguments of `draw_cloud`
    left_out: dict[Path, str]  # the files that are not used, each with the reason


def literal(value: Any) -> str:
    """Python for `value`, in which any text stays text."""
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{tree.quote(k)}: {literal(v)}' for k, v in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, str):
        return tree.quote(tree.escape(value))
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def are_plain(names: Iterable[str]) -> bool:
    """Whether none reads like a reference, which a list must escape and a table's keys need not."""
    return all(tree.escape(name) == name for name in names)


def classes_line(name: str, table: Mapping[str, Any]) -> str:
    return f"classes = {f'list({name})' if are_plain(table) else literal(list(table))}"


def round_size(value: float) -> float:
    """The nearest of 1, 1.25, 1.5, 2, ... times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return float(f"{power * min(_ROUND, key=lambda step: abs(math.log(step * power / value))):.3g}")


class Data:
    """The arguments of the folder's dataset, and the two splits that they give."""

    keeps_frame = False  # whether the dataset cannot recentre clouds or cut them up
    in_channels = "3 + len(fields)"  # as the model's section has it

    def __init__(self, survey: Survey, classes: list[str], **settings: Any) -> None:
        reader, self.root = survey.reader, str(survey.layout.root)
        by_blocks = settings.get("block_size") and survey.too_few_to_split()
        self.settings = {"task": reader.task, "fields": survey.fields(), **settings}
        self.settings |= {"exclude": survey.excluded} if survey.excluded else {}
        self.settings |= {"bin_width": reader.bin_width} if reader.bin_width else {}
        if sweeps := reader.encoding.sweeps:
            self.settings |= {"sweeps": sweeps} | ({"poses": reader.poses} if reader.poses else {})
            self.in_channels = "3 + len(fields) + 1"  # with the age of a point's sweep
        if not survey.states_validation():
            self.settings |= {"split_by": "blocks" if by_blocks else "files", "val_share": 0.2}

        def dataset(split: str, **more: Any) -> FolderDataset:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # `init` gives them once
                return FolderDataset(self.root, split, classes, **self.settings, **more)

        self.balance = bool(settings.get("block_size"))
        train = dataset("train", balance=self.balance)
        self.train: LidarDataset = train
        self.left_out = train.selection.left_out()
        unit = "blocks" if self.balance else "clouds"
        try:
            self.val_split, held = "val", len(dataset("val"))
        except ValueError:
            self.val_split, held = "train", 0
            warnings.warn(
                "too little data to hold any out: scores will be on training data", stacklevel=1
            )
        self.split = f"{len(set(self.train.ids))} {unit} for training, {held} for validation"
        if kept := len(train.selection.frames("test")):
            self.split += f"; {kept} more clouds are the test split"

    def header(self) -> str:
        return f"""\
# Written by `mmsparse init`. Edit it freely. Lengths are in the units of the clouds.

data_root = {literal(self.root)}"""

    def fields(self) -> str:
        return f"""\
# Inputs beside x, y and z. Each is divided by its number, or by each "cloud"'s own top value, or
# is compared with the "local" values.
fields = {literal(self.settings["fields"])}"""

    def datasets(self, pipeline: Iterable[str], shared: Iterable[str]) -> str:
        """`shared` are the settings that the config has at its top level."""
        names = {"data_root", "classes", "fields", *shared}
        values = {"data_root": None, "classes": None} | self.settings
        lines = [
            f'{k}="${{{k}}}"' if k in names else f"{k}={literal(v)}" for k, v in values.items()
        ]
        newline = ",\n    "
        balance = "\n    balance=True,  # blocks with rare classes come up more often"
        return f"""\
# {self.split}.
_data = dict(
    type="FolderDataset",
    {newline.join(lines)},
)
train_dataset = dict(
    _data,
    split="train",{balance if self.balance else ""}
    pipeline=[
        {f"{newline}    ".join(pipeline)},
    ],
)
val_dataset = dict(_data, split="{self.val_split}")"""


def recipe(epochs: int, batch_size: int, fine_tuning: bool, choice: Choice) -> str:
    """`epochs` and `batch_size` are those that suit a CPU."""
    lr = 0.0002 if fine_tuning else choice.rate
    epochs, batch_size = choice.by_size((epochs, batch_size), (4 * epochs, 2 * batch_size))
    note = choice.by_size("a CPU; more of them and a wider model do better", "a GPU")
    return f"""\
epochs = {epochs}  # sized for {note}
batch_size = {batch_size}
amp = "float16"  # on a GPU
optimizer = dict(type="AdamW", lr={lr}, betas=[0.95, 0.99], weight_decay=0.01, clip_norm=10)
schedule = dict(type="OneCycle", peak=10, end=0.01, rise=0.2)"""


def model_text(section: dict[str, Any], in_channels: str = "3 + len(fields)") -> str:
    """The lines that give `section` as the model, with the config's own shared values in it."""
    section = copy.deepcopy(section)
    section |= {name: _Code(f'"${{{name}}}"') for name in _SHARED if name in section}
    section["in_channels"] = _Code(in_channels)
    if "anchors" in section.get("bbox_head", {}):
        section["bbox_head"]["anchors"] = _Code('"${anchors}"')
    return f"model = {_python(section, '')}"


class _Code(str):
    """Python that we wrote, as opposed to a checkpoint's text."""


def _python(value: Any, indent: str) -> str:
    """Python for `value`, in which a checkpoint's text stays text and its numbers stay exact."""
    if isinstance(value, _Code):
        return value
    if isinstance(value, float):
        return repr(value) if math.isfinite(value) else f'float("{value}")'
    inner = f"{indent}    "
    if isinstance(value, list):
        start, items, end = "[", [_python(item, inner) for item in value], "]"
    elif not isinstance(value, dict):
        return literal(value)
    elif all(map(_is_name, value)):
        start, items, end = "dict(", [f"{k}={_python(v, inner)}" for k, v in value.items()], ")"
    else:
        items = [f"{tree.quote(k)}: {_python(v, inner)}" for k, v in value.items()]
        start, end = "{", "}"
    if len(line := f"{start}{', '.join(items)}{end}") < _LINE - 20 - len(indent):
        return line
    return start + "".join(f"\n{inner}{item}," for item in items) + f"\n{indent}{end}"


def _is_name(key: str) -> bool:
    plain = key.isascii() and key.isidentifier() and not key.startswith("__")
    return plain and not keyword.iskeyword(key)
