import copy

import pytest
import torch
from torch import nn

from mmsparse.engine.optimizer import FIRST_LOSS_SCALE, SGD, AdamW


def minimize(optimizer, loss, lr, beta):
    gradients = optimizer.gradients(loss)
    optimizer.update(gradients, lr, beta)
    return gradients.norm


@pytest.mark.parametrize("scale_loss", [False, True])
@pytest.mark.parametrize("clip_norm", [None, 0.5])
@pytest.mark.parametrize("kind", [AdamW, SGD])
def test_steps_equal_torchs_with_clipping(device, kind, scale_loss, clip_norm):
    ours = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Tanh(), nn.Conv2d(5, 2, 1))
    ours.to(device, memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours)
    optimizer = AdamW(ours.parameters(), scale_loss, 1, (0, 0.99), 1e-3, 0.1, clip_norm)
    reference = torch.optim.AdamW(theirs.parameters(), eps=1e-3, weight_decay=0.1)
    if kind is SGD:
        optimizer = SGD(ours.parameters(), scale_loss, 1, 0.9, 0.1, clip_norm)
        reference = torch.optim.SGD(theirs.parameters(), momentum=0.9, weight_decay=0.1)
    for step, size in enumerate([1, 1e-3, 10, 0.1]):  # norms on both sides of the clip
        x, lr, beta = torch.randn(4, 3, 6, 6, device=device), 0.01 * (step + 1), 0.9 - step / 50
        norm = minimize(optimizer, ours(x).square().sum() * size, lr, beta)
        reference.zero_grad()
        (theirs(x).square().sum() * size).backward()
        wanted = nn.utils.clip_grad_norm_(theirs.parameters(), clip_norm or torch.inf)
        reference.param_groups[0].update(lr=lr, betas=(beta, 0.99), momentum=beta)
        reference.step()
        torch.testing.assert_close(norm, wanted, rtol=2e-3, atol=0)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("kind", [AdamW, SGD])
def test_an_overflow_skips_the_step_and_halves_the_scale(device, kind, bad):
    weight = nn.Parameter(torch.ones(3, device=device))
    optimizer = kind([weight], scale_loss=True, lr=1, weight_decay=0, clip_norm=10)
    assert not minimize(optimizer, weight.sum() * bad, 0.25, 0.9).isfinite()
    assert weight.tolist() == [1, 1, 1] and optimizer.loss_scale == FIRST_LOSS_SCALE / 2
    minimize(optimizer, weight.sum(), 0.25, 0.9)
    assert weight.tolist() == pytest.approx([0.75] * 3)  # the first step is the rate itself
