"""One of the processes that test_ranks_on_a_gpu.py starts. It saves what it saw."""

import sys
from contextlib import closing
from pathlib import Path

import torch
from torch import distributed
from torch_settings import sync_debug_mode
from toy_configs import segmentor

from mmsparse.datasets import SimulatedDataset
from mmsparse.engine import Trainer, ranks
from mmsparse.graphs import graphed_step
from mmsparse.models import VoxelSegmentor
from mmsparse.registry import DATASETS, MODELS

STEPS, OVERFLOWING_STEP = 10, 4


@DATASETS.register_module()
class GrowingClouds(SimulatedDataset):
    """They outgrow the graph at another step in each rank, and rank 1 has an empty one."""

    drawn = 0

    def sample(self, index, seed):
        sample, rank = super().sample(index, seed), distributed.get_rank()
        self.drawn += 1
        rows = 0 if (rank, self.drawn) == (1, 4) else 300 if self.drawn <= 4 + 2 * rank else 1200
        return {k: v[:rows] if hasattr(v, "shape") else v for k, v in sample.items()}


@MODELS.register_module()
class ExtraInLastRank(VoxelSegmentor):
    """The other ranks have no gradient for `extra`, whose factor can be made to overflow."""

    ignores_spare_rows = True

    def __init__(self, **options):
        super().__init__(**options)
        self.extra = torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("factor", torch.ones(()))

    def loss(self, inputs):
        last = distributed.get_rank() == distributed.get_world_size() - 1
        extra = self.factor * (self.extra - self.extra.detach()) if last else self.factor * 0
        return super().loss(inputs) | {"extra": extra}


def run(**overrides):
    settings = dict(device="cuda", workers=0, batch_size=1, epochs=10, schedule=None, amp=False)
    settings |= dict(train_dataset__type="GrowingClouds", model__type="ExtraInLastRank")
    config = segmentor(optimizer=dict(type="SGD", lr=0.002), **settings | overrides)
    captures, capture = [], graphed_step.capture
    with closing(Trainer(config)) as trainer:
        trainer.train_dataloader.dataset.drawn = 0
        graphed_step.capture = lambda: captures.append(trainer.iter) or capture()
        for step in range(STEPS):
            overflows = config.amp and step == OVERFLOWING_STEP
            trainer.model.factor.fill_(1e38 if overflows else 1)
            trainer.step()
        graphed_step.capture = capture
        return {
            "state": {k: v for k, v in trainer.model.state_dict().items() if v.is_floating_point()},
            "log": trainer.read_log(),
            "scale": trainer.optim_wrapper.loss_scale.item(),
            "replays": trainer.graphed.replays if trainer.graphed else 0,
            "captures": captures,
        }


def main(folder, backend, rank, size):
    distributed.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
    seen = {
        "eager": run(cuda_graph=False),
        "graphed": run(),
        "float16": run(amp="float16", optim_wrapper__accumulative_counts=2),
        "synchronised": run(sync_norms=True),
    }
    if backend == "nccl":
        gradients, norm = [torch.ones(3, device="cuda")], torch.nn.BatchNorm1d(3, device="cuda")
        with sync_debug_mode("error"):
            ranks.average(gradients, norm)
    torch.save(seen, folder / f"rank{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
