import json
import socket
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from processes import environment
from toy_configs import detector, segmentor

from mmsparse.engine import Trainer, evaluate_checkpoint, load_checkpoint, load_config


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two torchruns of one process each, as on two machines."""
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [Path(__file__).with_name("two_ranks.py"), folder]
    env = environment(OMP_NUM_THREADS="1")
    nodes = [subprocess.Popen([*command, f"--node-rank={i}", *script], env=env) for i in (0, 1)]
    try:
        assert [node.wait(600) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    return [torch.load(folder / f"rank{rank}.pt", weights_only=True) for rank in (0, 1)]


def alone(config):
    trainer = Trainer(config)
    trainer.step()
    return trainer.model


def statistics(state):
    return {name: value for name, value in state.items() if "running" in name}


@pytest.mark.parametrize("sync", [False, True])
def test_the_ranks_hold_the_same_model_and_norms_span_them_if_asked(seen, sync):
    torch.testing.assert_close(seen[0]["step", sync], seen[1]["step", sync], rtol=0, atol=0)
    state, whole = seen[0]["step", sync][1], alone(detector(batch_size=2)).state_dict()
    assert list(state) == list(whole)
    pairs = zip(statistics(state).values(), statistics(whole).values(), strict=True)
    assert all(torch.allclose(*pair, atol=1e-5) for pair in pairs) == sync


@pytest.mark.parametrize(
    ("name", "sync"),
    [
        *product(["detector", "segmentor"], [False, True]),
        *product(["pv_rcnn", "voxelnext", "transfusion"], [True]),
    ],
)
def test_a_rank_with_an_empty_batch_takes_the_same_step(seen, name, sync):
    first, second = (
        (log, {key: one for key, one in state.items() if sync or "batches" not in key}, gradients)
        for log, state, gradients in (one[name, sync] for one in seen)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first[0]["grad_norm"] > 0


def test_the_norms_of_a_second_stages_pooling_span_the_ranks(seen):
    torch.testing.assert_close(*seen[1]["pooled"])


def test_running_statistics_are_the_mean_over_the_ranks(seen):
    full, fresh = alone(segmentor(batch_size=1)), Trainer(segmentor()).model
    for key, mean in statistics(seen[1]["segmentor", False][1]).items():
        torch.testing.assert_close(mean, (full.get_buffer(key) + fresh.get_buffer(key)) / 2)


def test_cumulative_norms_count_alike_and_frozen_ones_are_left_alone(seen):
    (first, zeros), (second, ones) = (one["unusual norms"] for one in seen)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert second["num_batches_tracked"] == 1 and zeros.eq(0).all() and ones.eq(1).all()


def test_a_run_from_before_the_setting_stays_synchronised_unless_told(seen):
    (unbroken, _), (resumed, stays), (told, ends) = seen[1]["resumed"]
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert stays and not ends
    assert not all(torch.equal(told[key], unbroken[key]) for key in statistics(told))


def test_an_empty_rank_adds_nothing_to_synchronised_statistics_or_gradients(seen):
    _, state, gradients = seen[1]["segmentor", True]
    model = alone(segmentor(batch_size=1))
    torch.testing.assert_close(statistics(state), statistics(model.state_dict()))
    norms = torch.stack([gradient.norm() for gradient in gradients])
    want = torch.stack([parameter.grad.norm() for parameter in model.parameters()])
    torch.testing.assert_close(2 * norms, want, rtol=1e-3, atol=1e-6)


def test_a_parameter_that_one_rank_leaves_unused_gets_the_mean(seen):
    assert seen[0]["unused"] == seen[1]["unused"] == 3


@pytest.mark.parametrize("length", [1, 3])
def test_each_sample_is_scored_once(folder, seen, length, tmp_path):
    config = load_config(segmentor(val_dataset__length=length).source)
    want = evaluate_checkpoint(config, folder / "whole/latest.pth", tmp_path)
    assert seen[0][f"scores of {length}"] == seen[1][f"scores of {length}"] == pytest.approx(want)
    ours, theirs = (
        json.loads((work_dir / "metrics.json").read_text())["details"]
        for work_dir in (tmp_path, folder / f"scores{length}")
    )
    assert ours == theirs and len(ours["files"]) == length


def test_a_run_takes_half_the_steps_and_resumes_exactly(folder, seen):
    whole, parts = (load_checkpoint(folder / name / "latest.pth") for name in ("whole", "signal"))
    assert (whole["step"], whole["sampler"]["position"]) == (8, 16)
    assert parts["sync_norms"] is False
    assert whole["optimizer"].pop("param_groups") == parts["optimizer"].pop("param_groups")
    for key in ("state_dict", "optimizer", "random_state", "other_random_states"):
        torch.testing.assert_close(whole[key], parts[key], rtol=0, atol=0)
    assert seen[0]["trained"] == seen[1]["trained"] != {}
    with pytest.raises(ValueError, match="began in 2 processes, and cannot go on in 1"):
        Trainer(segmentor(batch_size=1)).load_state_dict(whole)


def test_a_fault_in_one_rank_stops_both(folder, seen):
    for one in seen:
        assert "holds an earlier run" in one["again"]
        assert one["signal"].startswith("KeyboardInterrupt: after step 3")
        assert "step 3 is not finite" in one["nan"] and one["nan"].endswith(", spoilt")
    assert seen[0]["unreadable"] == "OSError: rank 1: frame.bin is cut short"
    assert load_checkpoint(folder / "unreadable/latest.pth")["step"] == 2
    assert not list((folder / "nan").glob("*.pth"))
