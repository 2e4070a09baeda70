"""The loop that validates and tests."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from mmengine.evaluator import Evaluator
from mmengine.runner import BaseLoop

from mmsparse.config.schema import build_section, encoding_of
from mmsparse.engine import loader, ranks
from mmsparse.engine.runner import Loader
from mmsparse.engine.training_data import scores_note
from mmsparse.evaluation import Metric
from mmsparse.inference.passes import Passes, predict_sample
from mmsparse.structures import Field
from mmsparse.utils.progress import track
from mmsparse.utils.tables import format_table

SAMPLES_PER_WORKER = 100  # fewer are read sooner than a worker starts


class ScoringLoop(BaseLoop):
    """Scores each sample once. `stage` is "val" or "test", as in the names of hooks' methods."""

    def __init__(self, runner: Any, dataset: Any, stage: str) -> None:
        super().__init__(runner, Loader(dataset, len(dataset), 1))
        self.stage, self.evaluator = stage, Evaluator(build_section("metric", runner.config.metric))
        self.evaluator.dataset_meta = getattr(dataset, "metainfo", None)
        self.dtype = runner.amp or torch.float32
        self.details: dict[str, Any] = {}  # the metrics' tables after a test, in the first process
        ranks.check(dataset)

    def note_overlap(self, checkpoint: Mapping[str, Any]) -> None:
        """Makes the tables say how many samples the checkpoint's contents were trained on."""
        note = scores_note(self.dataloader.dataset, self.runner.config.val_dataset, checkpoint)
        for metric in self.evaluator.metrics:
            metric.note = note

    def run(self) -> dict[str, Any]:
        runner = self.runner
        runner.call_hook(f"before_{self.stage}")
        runner.call_hook(f"before_{self.stage}_epoch")
        with ranks.together():
            self._process(runner.model.eval(), self.dataloader.dataset)
        # mmengine would gather through a shared folder, and expects equal shares.
        results = [list(chain(*ranks.gather(one.results))) for one in self.evaluator.metrics]
        with ranks.together():
            scores = self._scores(results) if runner.rank == 0 else {}
        scores = ranks.gather(scores)[0]
        runner.call_hook(f"after_{self.stage}_epoch", metrics=scores)
        runner.call_hook(f"after_{self.stage}")
        return scores

    def _scores(self, results: list[list[Any]]) -> dict[str, Any]:
        scores: dict[str, Any] = {}
        for metric, own in zip(self.evaluator.metrics, results, strict=True):
            prefix = f"{metric.prefix}/" if metric.prefix else ""
            found = {prefix + key: value for key, value in metric.compute_metrics(own).items()}
            if found and not isinstance(metric, Metric):  # ours print themselves
                heading = type(metric).__name__ + f" ({metric.note})" * bool(metric.note)
                rows = [[k, v if isinstance(v, float) else str(v)] for k, v in found.items()]
                self.runner.logger.info(f"Scores of\n{format_table([[heading, ''], *rows])}")
            if self.stage == "test" and isinstance(metric, Metric):
                self.details |= {prefix + k: v for k, v in metric.report_details(own).items()}
            for key in found.keys() & scores:
                raise ValueError(f"two metrics give {key}: give one of them a prefix")
            scores |= found
        return scores

    def _process(self, model: Any, dataset: Any) -> None:
        runner, config = self.runner, self.runner.config
        for metric in self.evaluator.metrics:
            metric.results.clear()
        indices = range(
            *(len(dataset) * (runner.rank + end) // runner.world_size for end in (0, 1))
        )
        workers = loader.choose_workers(config.workers, runner.device)
        workers = min(workers, len(indices) // SAMPLES_PER_WORKER)
        samples = loader.evaluation_samples(dataset, indices, workers)
        encoding = encoding_of(config.val_dataset, model)
        if self.stage == "test" and getattr(model, "test_augmentation", None) and len(dataset):
            model.voting = dataset[0].get("fields", {}).get("points", Field("point"))
            runner.logger.info(
                f"Each cloud is predicted {len(model.test_augmentation.moves)} times, as "
                "model.test_augmentation asks"
            )
        passes = Passes(model, self.dtype, config.cuda_graph)
        progress = track(indices, "Evaluating") if runner.rank == 0 else indices
        for index, (_, sample) in enumerate(zip(progress, samples, strict=True)):
            given = {"batch_idx": index, "data_batch": [sample]}
            runner.call_hook(f"before_{self.stage}_iter", **given)
            outputs = [predict_sample(passes, sample, encoding)]
            self.evaluator.process(outputs, [sample])
            runner.call_hook(f"after_{self.stage}_iter", **given, outputs=outputs)
