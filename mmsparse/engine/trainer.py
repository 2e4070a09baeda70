"""The runner that trains."""

from pathlib import Path
from typing import Any

import torch
from mmengine import dist
from mmengine.hooks import EMAHook
from mmengine.runner import set_random_seed

from mmsparse.checkpoints.files import load_weights, save_checkpoint
from mmsparse.checkpoints.transfer import transfer_weights
from mmsparse.checkpoints.upgrade import upgrade_state
from mmsparse.config import tree
from mmsparse.config.run_config import RunConfig
from mmsparse.config.schema import blamed_on, build_section, encoding_of
from mmsparse.config.short_keys import expand
from mmsparse.engine import ranks
from mmsparse.engine.hooks import CheckpointHook, LoggerHook
from mmsparse.engine.optim_wrapper import build_wrapper
from mmsparse.engine.runner import Runner
from mmsparse.engine.schedules import fit_to_run, needs_scores, run_through
from mmsparse.engine.scoring_loop import ScoringLoop
from mmsparse.engine.train_loop import TrainLoop
from mmsparse.engine.training_data import check_same_data, describe_training_data
from mmsparse.engine.work_dir import LATEST, link
from mmsparse.registry import default_scope
from mmsparse.utils.files import StrPath
from mmsparse.visualization.curves import draw_records


class Trainer(Runner):
    """The mmengine `Runner` that hooks get. Under `torchrun`, all processes call the same methods.

    Args:
        config: What `load_config` gives.
        work_dir: Where `train` saves and validates. Without it, this is the bare loop: it writes
            no files, and has neither the default logger and checkpoint hooks nor validation.
        state: A checkpoint's contents, to go on from.

    Attributes:
        model: On `device`.
    """

    def __init__(
        self,
        config: RunConfig,
        work_dir: StrPath | None = None,
        state: dict[str, Any] | None = None,
    ) -> None:
        ranks.join(config.device)
        self.superseded: list[str] = []  # checkpoints that go once the next is whole
        self._saves, self._saved = work_dir is not None, 0
        folder = None
        if work_dir is not None and dist.is_main_process():
            folder = Path(work_dir).expanduser()
            folder.mkdir(parents=True, exist_ok=True)
        with default_scope(config.default_scope):
            set_random_seed(config.seed)
            model, keys = build_section("model", config.model), expand(config, self._saves)
            super().__init__(config, model, keys, folder)
            self._build_loops()
            inherited = state.get("inherited", {}) if state else self._first_weights()
            self.training_data = describe_training_data(self.train_dataloader.dataset, inherited)
            if self.val_loop:
                self.val_loop.note_overlap({"config": config.source, **self.training_data})
            self._build_optimizer(keys)
            self.call_hook("before_run")
            if state:
                self.load_state_dict(state)
            self.call_hook("before_train")

    def _build_loops(self) -> None:
        config, scored = self.config, self._saves and self.config.val_dataset
        with ranks.together():
            held_out = scored and build_section("val_dataset", config.val_dataset)
        if scored:  # before any slow cache is built
            self._val_loop = ScoringLoop(self, held_out, "val")
        with ranks.together():
            dataset = build_section("train_dataset", config.train_dataset)
        ranks.check(dataset)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.benchmark = True  # dense maps never change shape
        self._train_loop = TrainLoop(self, dataset)
        self._train_dataloader = {"batch_size": config.batch_size}

    def _first_weights(self) -> dict[str, str]:
        """Gives the samples that those weights were trained on."""
        self._init_model_weights()
        if not self.config.load_from:
            return {}
        fields = encoding_of(self.config.train_dataset, self.model).fields
        with ranks.together():
            transfer = transfer_weights(self.model, self.config.load_from, fields)
        self.logger.info(transfer.summary())
        return transfer.trained_on

    def _build_optimizer(self, keys: dict[str, Any]) -> None:
        self._sync_norms = self.distributed and self.config.sync_norms
        if self.distributed:
            ranks.synchronise_norms(self.model, every=self._sync_norms)
            torch.manual_seed(self.seed + 1 + self.rank)  # each has its own dropout
        self.model.train()
        wrapper = self.optim_wrapper = build_wrapper(self.model, keys["optim_wrapper"])
        self.scale_lr(wrapper, keys["auto_scale_lr"])
        with blamed_on("param_scheduler" if self.config.param_scheduler else "schedule"):
            fitted = [fit_to_run(one, wrapper, self.max_iters) for one in keys["param_scheduler"]]
            self.param_schedulers = self.build_param_scheduler(fitted)
        wrapper.initialize_count_status(self.model, 0, self.max_iters)

    @property
    def graphed(self) -> Any:
        """Returns the `GraphedStep` that replays the steps, or None if they run eagerly."""
        return self.train_loop.graphed

    def step(self) -> None:
        """Trains on one batch. On a GPU it returns with the work queued, not done."""
        if not self.model.training:
            self.model.train()
        self.train_loop.run_iter()

    def read_log(self) -> dict[str, float]:
        """Returns means over the steps since the last call. It waits for the device.

        Raises FloatingPointError, with the samples' names, if one of those steps had a loss that
        was not finite.
        """
        return self.train_loop.read_log()

    def close(self) -> None:
        """Stops the workers and frees the CUDA graph. Another step would start them again."""
        self.train_loop.close()

    def train(self) -> dict[str, Any]:  # type: ignore[override]
        """Returns the last scores, after training to the end."""
        with default_scope(self.config.default_scope):
            scores = self.train_loop.run()
            self.call_hook("after_train")
            self.call_hook("after_run")
        return scores

    def validate(self) -> dict[str, Any]:
        """Returns the scores, none without a `val_dataset`. It also saves, and draws the curves."""
        if tree.at(self.config.default_hooks or {}, "checkpoint.interval") is None:
            self.save(only_by_step=True)
        scores = self.val_loop.run() if self.val_loop else {}
        self.model.train()
        if self._saves and self.rank == 0:
            draw_records(Path(self.work_dir))
        return scores

    def meddling_hook(self) -> str | None:
        """Returns why a hook keeps steps out of a graph, which would miss what it changes."""
        for hook in self.hooks:
            known = type(hook).__module__.startswith(("mmengine.", "mmsparse."))
            if not (known or getattr(hook, "graph_safe", False)):
                return f"the hook {type(hook).__name__} does not say graph_safe = True"
        return None

    def save(self, only_by_step: bool = False) -> None:
        """Saves this step once; with `only_by_step`, only if the checkpoint hook counts steps."""
        if self._saves and self.iter > self._saved:
            savers = [h for h in self.hooks if isinstance(h, CheckpointHook) and not h.by_epoch]
            if savers:
                savers[0]._save_checkpoint_with_step(self, self.iter, meta={})
            elif not only_by_step:
                self.save_checkpoint(self.work_dir, f"step_{self.iter:06}.pth")

    def save_checkpoint(  # type: ignore[override]
        self, out_dir: str, filename: str, *_: Any, save_optimizer: bool = True, **__: Any
    ) -> None:
        """Writes `filename` in `out_dir` atomically. With `save_optimizer` it can be resumed."""
        for hook in self.hooks:
            if isinstance(hook, LoggerHook):
                hook.flush(self)
        self.read_log()  # raises after a loss that was not finite: it may have spoilt the norms
        path, state = Path(out_dir, filename), self.state_dict()
        with ranks.together():
            if self.rank == 0:
                save_checkpoint(path, state if save_optimizer else state | {"optimizer": None})
                self.logger.info(f"Saved {path}")
                if not filename.startswith("best_"):
                    link(Path(self.work_dir, LATEST), path)
                while self.superseded:
                    if (old := Path(self.superseded.pop())) != path:
                        old.unlink(missing_ok=True)
        self._saved = state["step"] if save_optimizer else self._saved

    def state_dict(self) -> dict[str, Any]:
        """Returns all that a resumed run needs, as plain data. The tensors are the live ones."""
        random = {"cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            random["cuda"] = torch.cuda.get_rng_state(self.device)
        first, *others = ranks.gather(random)
        step = self.optim_wrapper.inner_count  # `iter` lags while hooks see a step
        if self.train_loop.validation_is_due():
            self.message_hub.update_info("due_step", self.iter)
        position = step * self.train_loop.samples_a_step
        state = {
            "config": self.config.source,
            "state_dict": self.model.state_dict(),
            "optimizer": self.optim_wrapper.state_dict(),
            "param_schedulers": [_progress(scheduler) for scheduler in self.param_schedulers],
            "runtime_info": tree.plain_items(self.message_hub.runtime_info),
            "step": step,
            "sampler": {"position": position, "length": len(self.train_dataloader.dataset)},
            "random_state": first,
            "other_random_states": others,
            "sync_norms": self._sync_norms,
            **self.training_data,
        }
        self.call_hook("before_save_checkpoint", checkpoint=state)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from the `state` that `state_dict` gave, or from a checkpoint's contents."""
        check_same_data(state, len(self.train_dataloader.dataset), self.training_data)
        state = upgrade_state(state, self.optim_wrapper.optimizer)
        randoms = [state["random_state"], *state["other_random_states"]]
        if len(randoms) != self.world_size:
            raise ValueError(
                f"the run began in {len(randoms)} processes, and cannot go on in "
                f"{self.world_size}: its batch and schedule would change"
            )
        if self.distributed and state["sync_norms"] and "sync_norms" not in self.config.source:
            self.logger.info("Batch norms stay synchronised, unless you set sync_norms=False")
            ranks.synchronise_norms(self.model, every=True)
            self._sync_norms = True
        self._resume, self._saved = True, state["step"]
        self.call_hook("after_load_checkpoint", checkpoint=state)
        if not any(isinstance(hook, EMAHook) for hook in self.hooks):  # or it has swapped them
            trained = state.get("ema_state_dict", {}).items()
            state["state_dict"] |= {k[7:]: v for k, v in trained if k.startswith("module.")}
        load_weights(self.model, state["state_dict"])
        self._load_optimizer(state)
        self.message_hub.update_info_dict(state["runtime_info"])
        self.train_loop.seek(state["step"])
        torch.set_rng_state(randoms[self.rank]["cpu"])
        if self.device.type == "cuda" and "cuda" in randoms[self.rank]:
            torch.cuda.set_rng_state(randoms[self.rank]["cuda"], self.device)

    def _load_optimizer(self, state: dict[str, Any]) -> None:
        wrapper, schedulers, saved = self.optim_wrapper, self.param_schedulers, state["optimizer"]
        epochs = tree.resolve(state["config"].get("epochs", 1), state["config"])
        stretched = epochs != self.max_epochs and not all(map(needs_scores, schedulers))
        if stretched or len(schedulers) != len(state["param_schedulers"]):  # version 1 has none
            with blamed_on("cannot resume"):
                run_through(schedulers, state["step"], len(self.train_dataloader))
            saved = saved | {k: v for k, v in wrapper.state_dict().items() if "param" in k}
        else:
            for scheduler, progress in zip(schedulers, state["param_schedulers"], strict=True):
                scheduler.load_state_dict(progress)
        wrapper.load_state_dict(saved)
        wrapper._inner_count = state["step"]


def _progress(scheduler: Any) -> dict[str, Any]:
    """Without what the config gives again, some of which the safe loader would refuse."""
    given = ("end", "T_max", "total_steps", "total_iters", "milestones", "_total_steps")
    return tree.plain_items({k: v for k, v in scheduler.state_dict().items() if k not in given})
