"""The training loop, whose step never waits for the device."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

import torch
from mmengine.runner import BaseLoop
from torch import Tensor

from mmsparse.engine import loader, ranks
from mmsparse.engine.runner import Loader
from mmsparse.graphs import GraphedStep, graph_obstacle
from mmsparse.structures.batch import Batch

STEPS_IN_FLIGHT = 2  # how far the host may run ahead of the device
MIN_LOSS_SCALE = 2.0**-8
VALIDATIONS = 4  # in a run, by default


class TrainLoop(BaseLoop):
    """Batches run across the ends of epochs, so an epoch need not be a whole number of steps."""

    def __init__(self, runner: Any, dataset: Any) -> None:
        config, self._samples = runner.config, len(dataset)
        self.samples_a_step = config.batch_size * runner.world_size
        steps = math.ceil(len(dataset) / self.samples_a_step)
        super().__init__(runner, Loader(dataset, steps, config.batch_size))
        if config.param_scheduler:  # mmengine's schedulers count on whole ones
            self._samples = steps * self.samples_a_step
        self.max_epochs, self.max_iters = config.epochs, self._first_step(config.epochs)
        self.iter, self.epoch, self.last_iter, self.stop_training = 0, 0, self.max_iters, False
        self.val_interval = config.val_interval or math.ceil(self.max_iters / VALIDATIONS)
        self.graphed: GraphedStep | None = None
        self.unread: list[tuple[list[str], Any, Tensor, float]] = []  # ids, names, values, rate
        self._batches: Iterator[Batch] | None = None
        self._in_flight: deque[tuple[torch.cuda.Event, Any]] = deque()
        # With priority, its short kernels and their syncs do not queue behind long ones.
        self._side = torch.cuda.Stream(priority=-1) if runner.device.type == "cuda" else None

    def _first_step(self, epoch: int) -> int:
        return math.ceil(epoch * self._samples / self.samples_a_step)

    def _epoch_of(self, step: int) -> int:
        return step * self.samples_a_step // self._samples

    def ends_epoch(self) -> bool:
        return self.iter == self._first_step(self.epoch)

    def seek(self, step: int) -> None:
        self.close()
        self.iter, self.epoch, self.unread = step, self._epoch_of(step), []

    def score_each_epoch(self, reader: str) -> None:
        """For a `reader` of the scores, whose patience mmengine counts in epochs."""
        if self.runner.config.val_dataset is None:
            raise ValueError(f"{reader} reads the validation scores, but there is no val_dataset")
        if self.runner.config.val_interval is None:
            self.val_interval = len(self.dataloader)

    def validation_is_due(self) -> bool:
        """By the interval, or by the one that the run had when it saved this step."""
        by_interval = self.iter > 0 and self.iter % self.val_interval == 0
        return by_interval or self.runner.message_hub.get_info("due_step") == self.iter

    def run(self) -> dict[str, Any]:
        """Trains up to `last_iter`, or until a hook stops it. Gives the last scores."""
        while self.iter < self.last_iter and not self.stop_training:
            if self.validation_is_due():  # also on resuming: a step is saved before its scores
                scores = self.runner.validate()
                if self.stop_training:
                    return scores
            self.runner.step()
        self.close()
        self.runner.save()
        return self.runner.validate()

    def run_iter(self) -> None:
        runner, index = self.runner, self.iter - self._first_step(self.epoch)
        if index == 0 or self._batches is None:
            runner.call_hook("before_train_epoch")
        try:
            with ranks.together():
                batch = self._next_batch()
                runner.call_hook("before_train_iter", batch_idx=index, data_batch=batch)
                inputs = self._prepare(batch)
        except (OSError, ValueError):  # a file went bad, before the step changed anything
            runner.save()
            raise
        work = self._backward
        terms, gradients = self.graphed(work, inputs) if self.graphed else work(inputs)
        # Outside the graph, so that each rank may capture or run eagerly at steps of its own.
        ranks.average(gradients, runner.model)
        norm = runner.optim_wrapper.update(gradients)
        values = torch.stack([*terms.values(), norm])  # a copy: the next replay overwrites them
        outputs = dict(zip((*terms, "grad_norm"), values.unbind(), strict=True))
        self.unread.append(
            (batch.ids, outputs.keys(), values, max(runner.optim_wrapper.get_lr()["lr"]))
        )
        if self._side:  # freed, `inputs` would be reused by the side stream before the step has run
            self._in_flight.append((torch.cuda.current_stream().record_event(), inputs))
            self._release(keep=STEPS_IN_FLIGHT)
        runner.call_hook("after_train_iter", batch_idx=index, data_batch=batch, outputs=outputs)
        self.iter += 1
        while self.iter >= self._first_step(self.epoch + 1):
            runner.call_hook("after_train_epoch")
            self.epoch += 1
        runner.call_hook("after_step")  # ours: the step and its epoch are over, so a save is whole

    def _backward(self, inputs: Any) -> tuple[dict[str, Tensor], list[Tensor]]:
        with self.runner.autocast():
            terms = self.runner.model.loss(inputs)
        terms = {"loss": torch.stack(list(terms.values())).sum(), **terms}
        gradients = self.runner.optim_wrapper.gradients(terms["loss"])
        return {name: term.detach() for name, term in terms.items()}, gradients

    def _next_batch(self) -> Batch:
        runner, config, dataset = self.runner, self.runner.config, self.dataloader.dataset
        if self._batches is None:
            draws = loader.training_draws(
                len(dataset), config.seed, self.iter * self.samples_a_step
            )
            draws = islice(draws, runner.rank, None, runner.world_size)
            workers = loader.choose_workers(config.workers, runner.device)
            pin = self._side is not None
            left = (self.max_epochs - self._epoch_of(step) for step in count(self.iter))
            self._batches = loader.training_batches(
                dataset, draws, config.batch_size, workers, pin, left
            )
            if self._side:
                self._side.wait_stream(torch.cuda.current_stream())  # for the model's buffers
                self.graphed = self._graph() if config.cuda_graph else None
        return next(self._batches)

    def _graph(self) -> GraphedStep | None:
        if obstacle := graph_obstacle(self.runner.model) or self.runner.meddling_hook():
            self.runner.logger.info(f"Steps run eagerly, and not as a CUDA graph: {obstacle}")
            return None
        return GraphedStep(self.runner.model.padding, self.runner.model)

    def _prepare(self, batch: Batch) -> Any:
        # The main stream is still busy with the last step, and these syncs do not wait for it.
        if self._side is None:
            return self.runner.model.prepare(batch)
        with torch.cuda.stream(self._side):
            inputs = self.runner.model.prepare(batch)
        torch.cuda.current_stream().wait_stream(self._side)
        return inputs

    def _release(self, keep: int) -> None:
        while len(self._in_flight) > keep:
            self._in_flight[0][0].synchronize()
            self._in_flight.popleft()

    def close(self) -> None:
        self._release(keep=0)
        self._batches = self.graphed = None

    def read_log(self) -> dict[str, float]:
        if not self.unread:
            return {}
        ids, names, values, rates = zip(*self.unread, strict=True)
        rank_ids, rank_values = zip(*ranks.gather((ids, torch.stack(values).cpu())), strict=True)
        log = dict(zip(names[0], torch.stack(rank_values).mean(0).T, strict=True))
        taken, scaled = log["grad_norm"].isfinite(), self.runner.optim_wrapper.loss_scale
        # While the loss scale finds its level, gradients overflow by design.
        searching = self.runner.amp == torch.float16 and scaled >= MIN_LOSS_SCALE
        for row, finite in enumerate(log["loss"].isfinite()):
            if not finite or not (searching or taken[row]):
                raise FloatingPointError(
                    f"the {'gradient' if finite else 'loss'} of step "
                    f"{self.runner.optim_wrapper.inner_count - len(ids) + row + 1} is not finite; "
                    f"its samples were {', '.join(chain(*(own[row] for own in rank_ids)))}"
                )
        self.unread, log["grad_norm"] = [], log["grad_norm"][taken]
        means = {name: column.mean().item() for name, column in log.items() if len(column)}
        skipped = {"skipped": int((~taken).sum())} if not taken.all() else {}
        return {"lr": rates[-1]} | means | skipped
