"""The work of `predict`: which clouds are still to be done, and the files for each."""

import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from functools import cache, partial
from itertools import chain
from pathlib import Path

from mmsparse.datasets.folder.layout import Frame
from mmsparse.inference.jobs import job_of
from mmsparse.inference.outputs import Outputs
from mmsparse.inference.passes import device_of
from mmsparse.inference.pipeline import attempt, predict_sources
from mmsparse.inference.prediction import Prediction
from mmsparse.inference.predictor import Predictor
from mmsparse.inference.ranking import RANKING, unsure_of, write_ranking
from mmsparse.inference.results import Results
from mmsparse.inference.sources import Source, Sources
from mmsparse.inference.tiles import TileLabeller
from mmsparse.io import PointCloud
from mmsparse.io.prediction_record import PredictionRecord
from mmsparse.utils.checks import check_count
from mmsparse.utils.progress import track
from mmsparse.visualization import draw_cloud


class ResultWriter:
    """Making one checks that no file would be lost, before any work is done.

    `settings` stands for the model and for every option that shapes a result. The clouds that
    `tiles` knows are streamed by it, and all others are read whole.
    """

    def __init__(
        self,
        model: Predictor,
        sources: Sources,
        outputs: Outputs,
        results: Results,
        pictures: int,
        settings: str,
        tiles: TileLabeller | None = None,
    ) -> None:
        self._model, self._outputs, self._results = model, outputs, results
        self.sources, self.in_order = sources, results.in_order
        self._tiles, self._neighbours = tiles, tiles.neighbours if tiles else {}
        clouds = list(sources.inputs)
        self._drawing = threading.Lock()  # for matplotlib
        drawn = clouds[: check_count("--pictures", pictures)]
        self._pictures = {cloud: outputs.path_of(cloud, ".png") for cloud in drawn}
        self._files = {cloud: outputs.path_of(cloud, results.suffix(cloud)) for cloud in clouds}
        own_files = (pair for pair in self._files.items() if results.suffix(pair[0]))
        for cloud, path in (*own_files, *self._pictures.items()):
            outputs.claim(cloud, path)
        self._unsure: dict[Path, float | None] = {}
        self._ranking = outputs.folder / RANKING
        if len(clouds) > 1:
            outputs.claim(self._ranking, self._ranking)
        results.check(self._files)
        job = cache(partial(job_of, settings))  # a recording's frames share one
        self._jobs = {
            cloud: job((*files, *sorted(self._neighbours.get(cloud, ()))))
            for cloud, files in sources.inputs.items()
        }

    def resume(self, redo: bool) -> list[Path]:
        """Tidies up after a stopped run, and gives the clouds that are still to be done."""
        self._outputs.remove_partial_files()
        redo = redo or self.in_order
        finished = set() if redo else set(filter(self._is_finished, self._files))
        self._results.keep([self._files[cloud] for cloud in finished])
        return [cloud for cloud in self._files if cloud not in finished]

    def rank(self, frames: Mapping[Path, Frame | None]) -> list[str]:
        """Ranks the clouds that are done, but for those with labels. Gives lines to show."""
        record, detects = PredictionRecord(self._outputs.folder), self._model.task == "detection"
        unsure, labelled = {}, self._results.labelled_by_user()
        for cloud, path in self._files.items() if len(self._files) > 1 else ():
            frame = frames.get(cloud)
            if cloud in labelled or (frame and (frame.boxes if detects else frame.point_labels)):
                continue
            if cloud in self._unsure:
                unsure[cloud] = self._unsure[cloud]
            elif record.job_of(path) == self._jobs[cloud]:  # by another run or process
                unsure[cloud] = record.unsure_of(path)
        if not (known := {cloud: value for cloud, value in unsure.items() if value is not None}):
            return [f"There is no {RANKING}: this model gives no confidence"] if unsure else []
        with self._outputs.writing(self._ranking, self._ranking) as path:
            write_ranking(path, known)
        return [f"{path} has the clouds to label next, the most unsure first"]

    def _is_finished(self, cloud: Path) -> bool:
        paths = (files[cloud] for files in (self._files, self._pictures) if cloud in files)
        return all(self._outputs.record.job_of(path) == self._jobs[cloud] for path in paths)

    def predict(
        self, clouds: Sequence[Path], divide: Mapping[str, float], check: bool
    ) -> Iterator[str | Exception]:
        """For each cloud a line, or its error: the others go on, and the end then raises."""
        model, done = self._model, 0
        tiled = self._label_tiles([cloud for cloud in clouds if cloud in self._neighbours])
        whole = predict_sources(
            self.sources.each([cloud for cloud in clouds if cloud not in self._neighbours]),
            partial(model.predict, divide=model.divisors(divide), check=check),
            self._write,
            in_groups=device_of(model.module).type == "cuda",
            in_order=self.in_order,
        )
        with self._results.opened() as last_lines, closing(tiled), closing(whole):
            # A recording that breaks off gives one error for all its remaining frames.
            for _, outcome in zip(track(clouds, "Predicting"), chain(tiled, whole), strict=False):
                if isinstance(outcome, Exception) and len(self._files) == 1:
                    raise outcome
                done += isinstance(outcome, str)
                yield outcome
        yield from last_lines
        if done < len(clouds):
            raise ValueError(f"{len(clouds) - done} of {len(clouds)} clouds failed")

    def _label_tiles(self, clouds: Sequence[Path]) -> Generator[str | Exception, None, None]:
        if not self._tiles:
            return
        sources = {source.path: source for source in self.sources.each(clouds)}
        with closing(self._tiles.predict(clouds)) as predictions:
            for path, found in predictions:
                if isinstance(found, Exception):
                    yield found
                else:
                    yield attempt(self._write, sources[path], found.sample, found)

    def _write(self, source: Source, cloud: PointCloud, found: Prediction) -> str:
        """Returns a line for the user."""
        writing = partial(self._outputs.writing, source.path, job=self._jobs[source.path])
        path, unsure = self._files[source.path], unsure_of(found)
        with writing(path, unsure=unsure) if self._results.suffix(source.path) else nullcontext():
            counts, drawn = self._results.write(source, path, found)
        self._unsure[source.path] = unsure
        summary = ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
        line = f"{path}: {summary or 'nothing found'}"
        if found.outside:
            line += f"; {max(found.outside, 0.001):.1%} of the points are outside the model's range"
        if source.path not in self._pictures or not len(cloud):
            return line
        with self._drawing, writing(self._pictures[source.path]) as picture:
            draw_cloud(picture, cloud, title=source.path.name, **drawn)
        return f"{line}; drawn in {picture}"
