"""What test_ranks.py has torchrun start in two processes. It saves what each of them saw."""

import copy
import signal
import sys
from pathlib import Path

import torch
from toy_configs import detector, pv_rcnn, segmentor, transfusion, voxelnext

from mmsparse.datasets import SimulatedDataset
from mmsparse.engine import Trainer, evaluate_checkpoint, load_config, ranks, train
from mmsparse.models import VoxelSegmentor
from mmsparse.models.roi_heads.neighbours import Neighbours
from mmsparse.models.roi_heads.set_abstraction import BallPooling
from mmsparse.registry import DATASETS, MODELS

SUMMING = {"optim_wrapper__accumulative_counts": 2}  # the signal comes in the middle of a sum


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


def faulty(config, fault, **overrides):
    FaultyInRankOne.fault = fault
    return config(train_dataset__type="FaultyInRankOne", batch_size=1, **overrides)


def one_step(config):
    trainer = Trainer(config)
    trainer.step()
    gradients = [parameter.grad for parameter in trainer.model.parameters()]
    return trainer.read_log(), trainer.model.state_dict(), gradients


def resumed_without_the_setting():
    """The second step of a synchronised run: unbroken, and from a checkpoint that does not say."""
    unbroken = Trainer(segmentor(batch_size=1, sync_norms=True))
    unbroken.step()
    state = copy.deepcopy(unbroken.state_dict())
    del state["sync_norms"], state["config"]["sync_norms"]
    trainers = [unbroken]
    for stated in ({}, {"sync_norms": False}):
        trainers.append(Trainer(segmentor(batch_size=1, **stated), state=copy.deepcopy(state)))
    for trainer in trainers:
        trainer.step()
    return [(one.model.state_dict(), one.state_dict()["sync_norms"]) for one in trainers]


def with_unusual_norms():
    """The state of a norm with a cumulative average, and of a frozen one that differs by rank."""
    trainer = Trainer(faulty(segmentor, "empty"))
    cumulative, frozen, *_ = (one for one in trainer.model.modules() if hasattr(one, "momentum"))
    cumulative.momentum = None
    frozen.eval().running_mean.fill_(trainer.rank)
    trainer.step()
    return cumulative.state_dict(), frozen.running_mean


def pooled_in_shares():
    """The gradients and state of a pooling: of all centres alone, and of each rank's together."""
    outcomes = []
    for shared in (False, True):
        torch.manual_seed(0)
        ball, features = BallPooling(4, 6).double(), torch.randn(20, 4).double()
        found = torch.randint(20, (30, 4)), torch.randn(30, 4, 3).double()
        if shared:
            ranks.synchronise_norms(ball, every=True)
            found = (one.split([10, 20])[torch.distributed.get_rank()] for one in found)
        ball(features, Neighbours(*found)).sin().sum().backward()
        gradients = [parameter.grad * (1 + shared) for parameter in ball.parameters()]
        ranks.average(gradients, ball)
        outcomes.append((gradients, ball.state_dict()))
    return outcomes


def failure(*arguments, **options):
    try:
        train(*arguments, **options)
    except (FloatingPointError, KeyboardInterrupt, OSError) as error:
        return f"{type(error).__name__}: {error}"


def main(folder):
    seen = {}
    for sync in (False, True):
        seen["step", sync] = one_step(detector(batch_size=1, sync_norms=sync))
        for config in (detector, segmentor):
            seen[config.__name__, sync] = one_step(faulty(config, "empty", sync_norms=sync))
    for config in (pv_rcnn, voxelnext, transfusion):
        seen[config.__name__, True] = one_step(faulty(config, "empty", sync_norms=True))
    seen["pooled"] = pooled_in_shares()
    seen["resumed"] = resumed_without_the_setting()
    seen["unusual norms"] = with_unusual_norms()
    trainer = Trainer(segmentor(model__type="HeadOfRankOne", batch_size=1))
    trainer.step()
    trainer.step()
    seen["unused"] = trainer.model.extra.grad
    config = faulty(segmentor, None, **SUMMING)
    seen["trained"] = train(config, folder / "whole")
    seen["again"] = failure(config, folder / "whole")
    for fault in ("unreadable", "signal", "nan"):
        seen[fault] = failure(faulty(segmentor, fault, **SUMMING), folder / fault)
    train(faulty(segmentor, None, **SUMMING), folder / "signal", resume=True)
    for length in (1, 3):
        scored = load_config(folder / "whole/config.py", {"val_dataset.length": length})
        checkpoint, work_dir = folder / "whole/latest.pth", folder / f"scores{length}"
        seen[f"scores of {length}"] = evaluate_checkpoint(scored, checkpoint, work_dir)
    torch.save(seen, folder / f"rank{torch.distributed.get_rank()}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
