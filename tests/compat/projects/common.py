"""What the programs that drive other projects' models share. They run under `mmsparse run`."""

import argparse
import time

import numpy as np
import torch


def scan(seed, count=6000):
    """(N, 4) points of ground and of three cars ahead, and the cars' (3, 7) boxes."""
    rng = np.random.default_rng(seed)
    boxes = np.array([[x, y, -1.7, 3.9, 1.6, 1.5, 0.1] for x, y in ((5, 0), (9, 3), (10, -3))])
    ground = rng.uniform([1, -6, -1.75], [12.5, 6, -1.65], (count // 2, 3))
    cars = [
        box[:3] + rng.uniform([-0.5, -0.5, 0], [0.5, 0.5, 1], (count // 6, 3)) * box[3:6]
        for box in boxes
    ]
    xyz = rng.permutation(np.concatenate([ground, *cars]))
    points = np.c_[xyz, rng.random(len(xyz))]
    return torch.from_numpy(points).float(), torch.from_numpy(boxes).float()


def seed_weights(model):
    """The same weights whichever library built the layers."""
    generator = torch.Generator().manual_seed(0)
    for _, weight in sorted(model.named_parameters()):
        if weight.dim() > 1:
            fan_in = weight.numel() / max(weight.shape[0], weight.shape[-1])
            weight.data.copy_(
                torch.randn(weight.shape, generator=generator) * (0.5 / fan_in) ** 0.5
            )
        elif weight.std() > 0:
            weight.data.copy_(torch.randn(weight.shape, generator=generator) * 0.01)


@torch.no_grad()
def predict(model, run):
    """`run()` in evaluation mode, after a first one has given the norms their statistics."""
    for module in model.eval().modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.train().momentum = 1.0
    run()
    model.eval()
    return run()


def train(model, loss_of, steps=2):
    """Raises unless the losses and gradients are finite, and reach most weights."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        grads = [one.grad for one in model.parameters() if one.grad is not None]
        assert loss.isfinite() and all(grad.isfinite().all() for grad in grads), "not finite"
        assert sum(bool(grad.any()) for grad in grads) > len(list(model.parameters())) / 2
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()


def main(run, models):
    """`run(name, device, trains)` gives outputs that another library's should match."""
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="+", choices=models)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-training", action="store_true")
    parser.add_argument("--out")
    args, outputs = parser.parse_args(), {}
    for name in args.models:
        start = time.perf_counter()
        torch.manual_seed(0)
        outputs[name] = run(name, args.device, not args.no_training).cpu()
        assert outputs[name].isfinite().all() and outputs[name].std() > 0
        print(f"{name} ran in {time.perf_counter() - start:.0f} s", flush=True)
    if args.out:
        torch.save(outputs, args.out)
