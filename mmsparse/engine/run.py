"""Whole runs: training in a work folder, and testing a checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mmengine import dist
from mmengine.hooks import Hook

from mmsparse.checkpoints.files import load_checkpoint
from mmsparse.checkpoints.restore import restore_model
from mmsparse.config.run_config import RunConfig
from mmsparse.config.short_keys import expand_for_testing
from mmsparse.config.stored import check_same_run, write_config
from mmsparse.engine import ranks
from mmsparse.engine.runner import Runner
from mmsparse.engine.scored_data import check_scored_data
from mmsparse.engine.scoring_loop import ScoringLoop
from mmsparse.engine.trainer import Trainer
from mmsparse.engine.training_data import dataset_to_test
from mmsparse.engine.work_dir import locked, metrics_file, newest_state, record_text
from mmsparse.inference.precision import DTypeName, choose_dtype, trained_dtype
from mmsparse.registry import default_scope
from mmsparse.utils.checks import check_count
from mmsparse.utils.files import StrPath, atomic_write


def train(
    config: RunConfig, work_dir: StrPath, max_steps: int | None = None, resume: bool = False
) -> dict[str, Any]:
    """Trains, saves and validates.

    Args:
        config: What `load_config` gives.
        work_dir: For checkpoints and logs.
        max_steps: Stop once this many steps are done in all. The schedule does not change.
        resume: Go on from the newest checkpoint in `work_dir`, if there is one.

    Returns:
        The last scores, by name. They are empty with no `val_dataset`.
    """
    if max_steps is not None:
        check_count("max_steps", max_steps, 1)
    ranks.join(config.device)
    folder, state = Path(work_dir).expanduser(), None
    with ExitStack() as stack:
        with ranks.together():
            if dist.is_main_process():  # the others need not see its disk
                stack.enter_context(locked(folder))
                if state := newest_state(folder, resume):
                    state = check_same_run(config, state, folder)
        trainer = Trainer(config, folder, ranks.gather(state)[0])
        stack.callback(trainer.close_log)
        stack.callback(trainer.close)
        del state
        loop = trainer.train_loop
        loop.last_iter = min(loop.max_iters, max_steps or loop.max_iters)
        written = write_config(Path(trainer.work_dir), config)
        size = sum(parameter.numel() for parameter in trainer.model.parameters())
        processes = f" in {trainer.world_size} processes" if trainer.distributed else ""
        trainer.logger.info(
            f"{config.model['type']} of {size:,} parameters on {trainer.device}{processes}, as in "
            f"{written.name}: {loop.iter} of {loop.max_iters} steps done, "
            f"{max(loop.last_iter - loop.iter, 0)} to go"
        )
        trainer.register_hook(stack.enter_context(_SaveOnSignal().listening()))
        return trainer.train()


class _SaveOnSignal(Hook):
    """The first Ctrl-C or SIGTERM saves after the step, and then stops. A second one stops."""

    priority, signalled, defers = "LOWEST", False, True

    @contextmanager
    def listening(self) -> Iterator[Hook]:
        def note(number: int, frame: object) -> None:
            if self.signalled or not self.defers:
                raise KeyboardInterrupt
            self.signalled = True

        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, note))
            yield self

    def after_step(self, runner: Any) -> None:
        self.defers = True
        if any(ranks.gather(self.signalled)):
            runner.save()
            raise KeyboardInterrupt(f"after step {runner.iter}; go on with --resume")

    def before_val(self, runner: Any) -> None:
        self.after_step(runner)
        self.defers = False  # the step is saved already

    def after_val(self, runner: Any) -> None:
        self.defers = True


def evaluate_checkpoint(
    config: RunConfig,
    checkpoint: StrPath,
    work_dir: StrPath | None = None,
    check: bool = True,
    dtype: DTypeName = None,
) -> dict[str, Any]:
    """Scores a checkpoint on the config's `val_dataset`.

    Args:
        config: What `load_config` gives.
        checkpoint: A file that training saved.
        work_dir: Where to write the scores and their details as metrics.json, if anywhere.
        check: Refuse clouds that are far from the training data, and boxes that miss their objects.
        dtype: As for `load_model`. An override of `amp` chooses it too.

    Returns:
        The scores, by name.
    """
    ranks.join(config.device)
    with default_scope(config.default_scope):
        with ranks.together():
            record = (
                work_dir and dist.is_main_process() and metrics_file(Path(work_dir).expanduser())
            )
            contents = load_checkpoint(checkpoint)
            runner = Runner(
                config, restore_model(config, contents), expand_for_testing(config), None
            )
        with ranks.together():
            dataset = dataset_to_test(config, contents)
        loop = runner._test_loop = ScoringLoop(runner, dataset, "test")
        with ranks.together():
            known = {} if "amp" in config.overridden else contents
            loop.dtype = choose_dtype(dtype, runner.device, trained_dtype(config.resolved(), known))
            if check and dist.is_main_process():
                check_scored_data(dataset, config, runner.model, contents)
        loop.note_overlap(contents)
        runner.close_log()
        scores = runner.test()
    if record:
        text = record_text(checkpoint=str(checkpoint), val=scores, details=loop.details)
        with atomic_write(record) as file:
            file.write(text.encode())
    return scores
