"""Likely mistakes in the user's boxes."""

import warnings
from collections import Counter, defaultdict

import numpy as np

from mmsparse.autoconfig.survey import Survey, warn_of
from mmsparse.datasets.folder.box_fit import Objects, check_fit, file_to_check

RARE_BOXES = 10


def check_boxes(found: Survey, objects: Objects, z_is_stated: bool) -> None:
    """Raises where most boxes miss their objects. `objects` are those of all the clouds."""
    by_file = {file_to_check(cloud.frame): cloud.found for cloud in found.clouds}
    state_z = "Say which it is, with --box-z centre or --box-z bottom"
    check_fit(by_file, None if z_is_stated else state_z)
    hollow = [path for path, own in by_file.items() if not own.inside.all()]
    count, total = np.count_nonzero(objects.inside == 0), len(objects.boxes)
    problem = f"{count} of {total} boxes have no points in them"
    warn_of([str(path.relative_to(found.layout.root)) for path in hollow], problem)


def count_classes(names: np.ndarray) -> dict[str, int]:
    """Commonest first, each in its commonest spelling."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for name in names.tolist():
        spellings[name.casefold()][name] += 1
    counts: Counter[str] = Counter()
    for forms in spellings.values():
        usual = forms.most_common(1)[0][0]
        counts[usual] = forms.total()
        if len(forms) > 1:
            warnings.warn(
                f"{' and '.join(sorted(forms))} differ only in case, and count as {usual}",
                stacklevel=1,
            )
    rare = [f"{name} ({count})" for name, count in counts.most_common() if count < RARE_BOXES]
    warn_of(rare, "too few boxes to learn well")
    return dict(counts.most_common())
