"""What test_ranks.py has torchrun start in two processes. It saves what each of them saw."""

import signal
import sys
from pathlib import Path

import torch
from toy_configs import detector, segmentor

from mmsparse.datasets import SimulatedDataset
from mmsparse.engine import Trainer, evaluate_checkpoint, load_config, train
from mmsparse.models import VoxelSegmentor
from mmsparse.registry import DATASETS, MODELS


@DATASETS.register_module()
class FaultyInRankOne(SimulatedDataset):
    fault = None

    def sample(self, index, seed):
        sample = super().sample(index, seed)
        self.drawn = getattr(self, "drawn", 0) + 1
        if torch.distributed.get_rank() == 0:
            return sample
        if self.fault == "empty":
            return {k: v[:0] if hasattr(v, "shape") else v for k, v in sample.items()}
        if self.drawn == 3:
            if self.fault == "unreadable":
                raise OSError("frame.bin is cut short")
            if self.fault == "signal":
                signal.raise_signal(signal.SIGINT)
            if self.fault == "nan":
                sample["points"][:, 3], sample["id"] = float("nan"), "spoilt"
        return sample


@MODELS.register_module()
class HeadOfRankOne(VoxelSegmentor):
    def __init__(self, **options):
        super().__init__(**options)
        self.extra = torch.nn.Parameter(torch.ones(()))

    def loss(self, inputs):
        extra = 6 * self.extra if torch.distributed.get_rank() else torch.zeros(())
        return super().loss(inputs) | {"extra": extra}


def faulty(config, fault):
    FaultyInRankOne.fault = fault
    return config(train_dataset__type="FaultyInRankOne", batch_size=1)


def one_step(config):
    trainer = Trainer(config)
    trainer.step()
    gradients = [parameter.grad for parameter in trainer.model.parameters()]
    return trainer.read_log(), trainer.model.state_dict(), gradients


def failure(*arguments, **options):
    try:
        train(*arguments, **options)
    except (FloatingPointError, KeyboardInterrupt, OSError) as error:
        return f"{type(error).__name__}: {error}"


def main(folder):
    seen = {"step": one_step(detector(batch_size=1))}
    for config in (detector, segmentor):
        seen[f"empty {config.__name__}"] = one_step(faulty(config, "empty"))
    trainer = Trainer(segmentor(model__type="HeadOfRankOne", batch_size=1))
    trainer.step()
    trainer.step()
    seen["unused"] = trainer.model.extra.grad
    config = faulty(segmentor, None)
    seen["trained"] = train(config, folder / "whole")
    seen["again"] = failure(config, folder / "whole")
    for fault in ("unreadable", "signal", "nan"):
        seen[fault] = failure(faulty(segmentor, fault), folder / fault)
    train(faulty(segmentor, None), folder / "signal", resume=True)
    for length in (1, 3):
        scored = load_config(folder / "whole/config.py", {"val_dataset.length": length})
        seen[f"scores of {length}"] = evaluate_checkpoint(scored, folder / "whole/latest.pth")
    torch.save(seen, folder / f"rank{torch.distributed.get_rank()}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
