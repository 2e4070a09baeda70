"""The files that go with a cloud: those that are named, and those near it."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from mmsparse.datasets.folder.file_kinds import is_label_folder, plain_stem, untagged
from mmsparse.io.scene_folders import COORD, as_one_file

_Found = TypeVar("_Found")
_Source = TypeVar("_Source")


def files_named(cloud: Path, folders: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
    """Those in `folders` that have the cloud's name, other than the cloud itself."""
    named = as_one_file(cloud)
    stems = plain_stem(named), named.stem, named.name
    kinds = {suffix.lower() for suffix in suffixes}
    found: list[Path] = []
    for folder in folders:
        paths = (folder / name for name in _names_in(folder) if name.startswith(stems[0]))
        found += [
            path
            for path in paths
            if path.suffix.lower() in kinds and {path.stem, untagged(path.stem)} & set(stems)
        ]
    files = filter(os.path.isfile, found)
    return [path for path in files if not (cloud.exists() and path.samefile(cloud))]


def sources_named(copy: Path, folder: Path) -> list[Path]:
    """The E57 file or the scene in `folder` of which a PLY file may be the copy."""
    if copy.suffix.lower() != ".ply":
        return []
    scenes = [one / COORD for one in (folder, folder / copy.stem) if one.name == copy.stem]
    return files_named(copy, [folder], [".e57"]) + list(filter(Path.is_file, scenes))


def files_near(cloud: Path, suffixes: Sequence[str]) -> list[Path]:
    """Beside the cloud, or in a folder of labels."""
    here = as_one_file(cloud).parent
    # Not `..` where there is a choice, so that a linked folder keeps its place.
    above = here.parent if here.name not in ("", "..") else here / ".."
    top = above.parent if above.name not in ("", "..") else above / ".."
    folders = [*_label_folders(here), *_label_folders(above)]
    folders += [folder / here.absolute().name for folder in _label_folders(top)]  # labels/train/
    return files_named(cloud, [*folders, here], suffixes)


def readable(read: Callable[[Path], _Found], paths: Iterable[Path]) -> dict[Path, _Found]:
    """A file that nobody asked for must not keep the cloud from being seen."""
    found = {}
    for path in paths:
        try:
            found[path] = read(path)
        except (OSError, ValueError) as error:
            warnings.warn(f"left out of the picture: {error}", stacklevel=2)
    return found


def agreed(
    found: Mapping[_Source, _Found], same: Callable[[_Found, _Found], bool], way_out: str
) -> dict[_Source, _Found]:
    """The first entry, if there is any. The others must say the same."""
    first = dict(list(found.items())[:1])
    for (source, content), other in itertools.product(first.items(), list(found)[1:]):
        if not same(content, found[other]):
            raise ValueError(f"{source} and {other} disagree; choose what to draw with {way_out}")
    return first


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:  # absent, a file, or not ours to read
        return []


def _label_folders(parent: Path) -> list[Path]:
    """With those inside them, such as labels/segmentation."""
    outer = [parent / name for name in filter(is_label_folder, _names_in(parent))]
    return outer + [one / name for one in outer for name in filter(is_label_folder, _names_in(one))]
