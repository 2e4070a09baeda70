"""A whole training run: resuming, logging, saving and evaluating."""

import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from time import monotonic
from typing import Any

from mmsparse.engine import tree
from mmsparse.engine.checkpoint import load_checkpoint
from mmsparse.engine.config import RunConfig, load_config
from mmsparse.engine.evaluate import Evaluator
from mmsparse.engine.trainer import Trainer
from mmsparse.engine.work_dir import WorkDir
from mmsparse.utils.checks import check_count
from mmsparse.utils.files import StrPath
from mmsparse.utils.progress import format_duration

LONGEST_SILENCE = 30.0  # seconds between log lines, however slow the steps

# A resumed run may differ in these. Other shared values show in the sections that use them.
_FREE_ON_RESUME = {
    *("data_root", "val_dataset", "metric", "amp", "cuda_graph", "device", "workers"),
    *("log_interval", "checkpoint_interval", "keep_checkpoints", "val_interval"),
}


def train(
    config: RunConfig, work_dir: StrPath, max_steps: int | None = None, resume: bool = False
) -> dict[str, Any]:
    """Trains, saves and evaluates. Returns the final metrics, or {} with no `val_dataset`.

    Args:
        max_steps: Stop once this many steps are done in all. The schedule does not change.
        resume: Go on from the newest checkpoint in `work_dir`, if there is one.
    """
    if max_steps is not None:
        check_count("max_steps", max_steps, 1)
    with WorkDir(work_dir) as folder:
        earlier = folder.checkpoints()
        if earlier and not resume:
            raise FileExistsError(
                f"{folder.path} holds an earlier run ({earlier[-1].name}): go on with --resume, "
                "or choose another --work-dir"
            )
        state = load_checkpoint(earlier[-1]) if earlier else None
        if state:
            _check_same_run(config, state, folder)
        with closing(Trainer(config)) as trainer:
            evaluator = Evaluator(config) if config.val_dataset else None
            if state:
                trainer.load_state_dict(state)
                folder.logger.info(f"Resuming from {earlier[-1]}")
            elif resume:
                folder.logger.info(f"{folder.path} holds no checkpoint, so training starts afresh")
            del state
            folder.write_config(config.source)
            return _Run(trainer, evaluator, folder, max_steps).finish()


def _check_same_run(config: RunConfig, state: dict[str, Any], folder: WorkDir) -> None:
    if not {"optimizer", "step", "sampler", "random_state"} <= state.keys():
        raise ValueError(f"{folder.checkpoints()[-1]} holds weights only, and cannot be resumed")
    free = _FREE_ON_RESUME | (config.overridden & {"epochs"})
    began = load_config(state["config"]).resolved()
    for key, now, then in tree.differences(config.resolved(), began):
        if not free & set(key.split(".")):
            raise ValueError(
                f"cannot resume: the run began with {key}={then}, not {now}; its own config is "
                f"{folder.path / 'config.py'}"
            )


class _Run:
    def __init__(
        self, trainer: Trainer, evaluator: Evaluator | None, folder: WorkDir, max_steps: int | None
    ) -> None:
        self.trainer, self.evaluator, self.folder = trainer, evaluator, folder
        self.last_step = min(trainer.total_steps, max_steps or trainer.total_steps)
        self.saved_step = self.logged_step = trainer.steps_done
        self.logged_time = monotonic()

    def finish(self) -> dict[str, Any]:
        trainer, config, log = self.trainer, self.trainer.config, self.folder.logger.info
        size = sum(parameter.numel() for parameter in trainer.model.parameters())
        log(
            f"{config.model['type']} of {size:,} parameters on {trainer.device}: "
            f"{trainer.steps_done} of {trainer.total_steps} steps done, "
            f"{max(self.last_step - trainer.steps_done, 0)} to go"
        )
        with _deferred_signals() as signals:
            while trainer.steps_done < self.last_step and not signals:
                try:
                    trainer.step()
                except (OSError, ValueError):  # a file went bad, before the step changed anything
                    self._save()
                    raise
                step = trainer.steps_done
                if step % config.log_interval == 0 or self._silence() > LONGEST_SILENCE:
                    self._log()
                if step % config.checkpoint_interval == 0:
                    self._save()
                if step % config.val_interval == 0 and step < self.last_step:
                    self._save()
                    self._evaluate()
            self._save()
        if signals:
            raise KeyboardInterrupt(f"after step {trainer.steps_done}; go on with --resume")
        trainer.close()
        return self._evaluate()

    def _silence(self) -> float:
        return monotonic() - self.logged_time

    def _log(self) -> None:
        step, values = self.trainer.steps_done, self.trainer.read_log()
        if not values:
            return
        speed = (step - self.logged_step) / self._silence()
        terms = "  ".join(f"{name} {value:.4g}" for name, value in values.items())
        left = format_duration((self.last_step - step) / speed)
        self.folder.logger.info(
            f"step {step}/{self.last_step}  {terms}  {speed:.3g}/s  {left} left"
        )
        self.folder.record(step, "train", values | {"steps_per_second": speed})
        self.logged_step, self.logged_time = step, monotonic()

    def _save(self) -> None:
        self._log()  # raises after a loss that was not finite: it may have spoilt the norms
        if self.trainer.steps_done > self.saved_step:
            path = self.folder.save(self.trainer.state_dict(), self.trainer.config.keep_checkpoints)
            self.folder.logger.info(f"Saved {path}")
            self.saved_step, self.logged_time = self.trainer.steps_done, monotonic()

    def _evaluate(self) -> dict[str, Any]:
        if self.evaluator is None:
            return {}
        step, metrics = self.trainer.steps_done, self.evaluator(self.trainer.model)
        self.folder.record(step, "val", metrics)
        self.logged_time = monotonic()
        return metrics


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes the first Ctrl-C or SIGTERM in a list instead of stopping. A second one stops."""
    seen: list[int] = []

    def note(number: int, frame: object) -> None:
        if seen:
            raise KeyboardInterrupt
        seen.append(number)

    main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if main else []
    handlers = [signal.signal(number, note) for number in numbers]
    try:
        yield seen
    finally:
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler)
