import pytest

from mmsparse.engine.schedules import OneCycle, StepDecay


def test_one_cycle():
    rates = [OneCycle()(done, 2.0, 0.95) for done in (0, 0.2, 0.4, 0.7, 1 - 1e-9)]
    assert [lr for lr, _ in rates] == pytest.approx([2, 11, 20, 10.0001, 2e-4])
    assert [beta for _, beta in rates] == pytest.approx([0.95, 0.9225, 0.895, 0.9225, 0.95])


def test_step_decay():
    schedule = StepDecay([24 / 36, 32 / 36], warmup=0.1)
    rates = [schedule(epoch / 36, 1.0, 0.9)[0] for epoch in (0, 1.8, 23.9, 24, 32)]
    assert rates == pytest.approx([0.01, 0.505, 1, 0.1, 0.01])
