"""What the numbers in a file of point labels are called."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmsparse.datasets.folder.file_kinds import CLASS_LISTS
from mmsparse.datasets.semantickitti import IGNORED_IDS, RAW_IDS, are_raw_ids
from mmsparse.io.class_lists import ASPRS, read_class_list
from mmsparse.io.las import is_las
from mmsparse.visualization.nearby import readable
from mmsparse.visualization.predictions import is_prediction

NO_CLASS = ("never classified", "unlabelled")  # standard names


def stated_names(classes: Sequence[str]) -> tuple[dict[int, str], list[Path]]:
    """With the file that they are from, if any."""
    path = Path(classes[0]).expanduser()
    is_file = len(classes) == 1 and path.suffix.lower() in (".json", ".txt", ".csv", ".tsv")
    return (read_class_list(path), [path]) if is_file else (dict(enumerate(classes)), [])


def listed_names(path: Path) -> tuple[dict[int, str], list[Path]]:
    """From the lists beside the labels or a folder above. Predictions have a list of their own."""
    depth = 1 if is_prediction(path) else 2
    files = (folder / name for folder in path.absolute().parents[:depth] for name in CLASS_LISTS)
    lists = readable(read_class_list, filter(Path.is_file, files))
    for (one, ours), (other, theirs) in itertools.combinations(lists.items(), 2):
        for value in sorted(ours.keys() & theirs.keys()):
            if ours[value].casefold() != theirs[value].casefold():
                raise ValueError(
                    f"label {value} is {ours[value]!r} in {one} and {theirs[value]!r} in {other};"
                    " choose the names with --classes FILE"
                )
    return {value: name for names in lists.values() for value, name in names.items()}, list(lists)


def standard_names(path: Path, field: str | None, values: np.ndarray) -> dict[int, str]:
    """Those of LAS, or of SemanticKITTI where both the layout and the ids are its own."""
    if field == "classification" and is_las(path):
        return {0: "never classified", **ASPRS}
    folders = [folder.name for folder in path.absolute().parents[:3]]
    if path.suffix != ".label" or "sequences" not in folders or not are_raw_ids(values):
        return {}
    names = dict.fromkeys(IGNORED_IDS, "unlabelled")
    return names | {i: name for name, ids in RAW_IDS.items() for i in ids}
