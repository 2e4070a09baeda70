"""The work of `predict`: which clouds are still to be done, and the files for each."""

import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from mmsparse.inference.jobs import job_of
from mmsparse.inference.outputs import Outputs
from mmsparse.inference.passes import device_of
from mmsparse.inference.pipeline import predict_files
from mmsparse.inference.predictor import Prediction, Predictor
from mmsparse.io import PointCloud
from mmsparse.utils.checks import check_count
from mmsparse.utils.progress import track
from mmsparse.visualization import draw_cloud


class Results(Protocol):
    """One kind of file that predictions are written as."""

    def suffix(self, cloud: Path) -> str:
        """Of the file for `cloud`."""

    def check(self, files: Mapping[Path, Path]) -> None:
        """Is given each cloud's file before any work, and raises if they cannot be written."""

    def keep(self, paths: Collection[Path]) -> None:
        """Is given the files that an earlier run has finished, in one process only."""

    def write(
        self, source: Path, path: Path, found: Prediction
    ) -> tuple[Counter[str], dict[str, Any]]:
        """In any thread. Gives the count of each class, and arguments for `draw_cloud`."""


class ResultWriter:
    """Making one checks that no file would be lost, before any work is done.

    `settings` stands for the model and for every option that shapes a result.
    """

    def __init__(
        self,
        model: Predictor,
        clouds: Sequence[Path],
        outputs: Outputs,
        results: Results,
        pictures: int,
        bin_width: int | None,
        settings: str,
    ) -> None:
        self._model, self._outputs, self._results = model, outputs, results
        self._bin_width = bin_width
        self._drawing = threading.Lock()  # for matplotlib
        drawn = clouds[: check_count("--pictures", pictures)]
        self._pictures = {cloud: outputs.path_of(cloud, ".png") for cloud in drawn}
        self._files = {cloud: outputs.path_of(cloud, results.suffix(cloud)) for cloud in clouds}
        for cloud, path in (*self._files.items(), *self._pictures.items()):
            outputs.claim(cloud, path)
        results.check(self._files)
        self._jobs = {cloud: job_of(settings, [cloud]) for cloud in clouds}

    def resume(self, redo: bool) -> list[Path]:
        """Tidies up after a stopped run, and gives the clouds that are still to be done."""
        self._outputs.remove_partial_files()
        finished = set() if redo else set(filter(self._is_finished, self._files))
        self._results.keep([self._files[cloud] for cloud in finished])
        return [cloud for cloud in self._files if cloud not in finished]

    def _is_finished(self, cloud: Path) -> bool:
        paths = (files[cloud] for files in (self._files, self._pictures) if cloud in files)
        return all(self._outputs.record.job_of(path) == self._jobs[cloud] for path in paths)

    def predict(
        self, clouds: Sequence[Path], divide: Mapping[str, float], check: bool
    ) -> Iterator[str | Exception]:
        """For each cloud a line, or its error: the others go on, and the end then raises."""
        model, failed = self._model, 0
        divide = model.divisors(divide)
        outcomes = predict_files(
            clouds,
            partial(model.read, bin_width=self._bin_width),
            partial(model.predict, divide=divide, check=check),
            self._write,
            in_groups=device_of(model.module).type == "cuda",
        )
        with closing(outcomes):
            for _, outcome in zip(track(clouds, "Predicting"), outcomes, strict=True):
                if isinstance(outcome, Exception):
                    if len(self._files) == 1:
                        raise outcome
                    failed += 1
                yield outcome
        if failed:
            raise ValueError(f"{failed} of {len(clouds)} clouds failed")

    def _write(self, source: Path, cloud: PointCloud, found: Prediction) -> str:
        """Returns a line for the user."""
        writing = partial(self._outputs.writing, source, job=self._jobs[source])
        with writing(self._files[source]) as path:
            counts, drawn = self._results.write(source, path, found)
        summary = ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
        line = f"{path}: {summary or 'nothing found'}"
        if found.outside:
            line += f"; {max(found.outside, 0.001):.1%} of the points are outside the model's range"
        if source not in self._pictures or not len(cloud):
            return line
        with self._drawing, writing(self._pictures[source]) as picture:
            draw_cloud(picture, cloud, title=source.name, **drawn)
        return f"{line}; drawn in {picture}"
