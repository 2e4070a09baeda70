"""Reading a checkpoint that pickles other libraries' objects, without running any of their code."""

import pickletools
import re
import zipfile
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from mmsparse.checkpoints.files import FORMAT, check_sums
from mmsparse.utils.files import StrPath

MAX_FOREIGN_NAMES = 1000  # real files have a dozen
_LEGACY_HEADERS = 3  # pickles that come before the contents, in a file that is not a zip


class _Ignored:
    """Stands in for a class or function that the file names, and does nothing."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _AsDict:
    """torch's loader fills no subclass of dict, so this gives a plain one in its place."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict(arguments[0] if arguments and isinstance(arguments[0], dict) else ())


class _AsList:
    def __new__(cls, *arguments: Any) -> Any:
        return []


def pickled_texts(path: Path) -> Iterator[tuple[str, str]]:
    """The (opcode, text) of each string and each named global in the file. Nothing is built."""
    with open(path, "rb") as file:
        zipped = file.read(4) == b"PK\x03\x04"
        file.seek(0)
        stream: Any = file
        if zipped:
            archive = zipfile.ZipFile(file)
            stream = archive.open(f"{archive.namelist()[0].partition('/')[0]}/data.pkl")
        for _ in range(1 if zipped else _LEGACY_HEADERS + 1):
            for opcode, argument, _ in pickletools.genops(stream):
                if isinstance(argument, str):
                    yield opcode.name, argument


def has_foreign_key(path: StrPath, key: re.Pattern[str]) -> bool:
    """Whether the file has a text that starts as `key` does, and is not a checkpoint of ours."""
    try:
        for _, text in pickled_texts(Path(path).expanduser()):
            if text == FORMAT:  # ours open with it
                return False
            if key.match(text):
                return True
    except Exception:  # whoever goes on to load the file says what is wrong with it
        pass
    return False


def load_foreign_checkpoint(path: Path) -> Any:
    """The file's tensors and plain data, by torch's safe loader. Other objects come back empty."""
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such checkpoint file")
    if torch.__version__ < "2.6":
        raise ImportError(f"reading {path} without running its code needs torch 2.6 or later")
    try:
        names = {text for opcode, text in pickled_texts(path) if opcode == "GLOBAL"}
        if len(names) > MAX_FOREIGN_NAMES:
            raise ValueError(f"it names {len(names)} classes; the limit is {MAX_FOREIGN_NAMES}")
        # The loader looks in its own list first, so tensors and containers remain what they are.
        with (
            torch.serialization.safe_globals(list(map(_stand_in, names))),
            open(path, "rb") as file,
        ):
            check_sums(file)
            return torch.load(file, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # damage shows as any of a dozen types
        raise ValueError(
            f"{path} is damaged, is not a checkpoint, or cannot be read without running code in it"
        ) from error


def _stand_in(pickled_name: str) -> tuple[Any, str]:
    module, _, name = pickled_name.partition(" ")
    # Protocol 2 spells the standard library as Python 2 did.
    module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
    kind: type = _AsDict if name.lower().endswith("dict") else _Ignored
    return _AsList if name.lower().endswith(("list", "deque")) else kind, f"{module}.{name}"
