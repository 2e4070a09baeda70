"""One card stands in for several: two processes share it over gloo, or one uses NCCL alone."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from processes import environment


def launch(folder, backend, size):
    command = [sys.executable, Path(__file__).with_name("gpu_rank.py"), folder, backend]
    env = environment(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    ranks = [subprocess.Popen([*command, str(rank), str(size)], env=env) for rank in range(size)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"rank{rank}.pt", weights_only=True) for rank in range(size)]


@pytest.mark.parametrize(("backend", "size"), [("gloo", 2), ("nccl", 1)])
def test_ranks_replay_their_own_graphs_and_hold_the_same_model(gpu, tmp_path, backend, size):
    seen = launch(tmp_path, backend, size)
    for rank, own in enumerate(seen):
        for name, run in own.items():
            eager = name == "eager" or (name == "synchronised" and size > 1)
            assert run["replays"] == (0 if eager else 8)
            for key in ("state", "log", "scale"):
                torch.testing.assert_close(run[key], seen[0][name][key], rtol=0, atol=0)
        assert own["graphed"]["captures"][:2] == [2, 4 + 2 * rank]
        graphed, eager = own["graphed"]["state"], own["eager"]["state"]
        torch.testing.assert_close(graphed, eager, rtol=2e-3, atol=2e-4)
        assert graphed["extra"] < 0
        assert own["float16"]["log"]["skipped"] and own["float16"]["scale"] < 2**12
        assert all(one.isfinite().all() for one in own["float16"]["state"].values())
