"""Python in a process of its own, which imports this checkout and the tests' helpers."""

import multiprocessing
import os
import resource
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from project_files import ROOT

MEMORY_CAP = 512 << 20  # beyond what the imports take


def environment(paths=(ROOT, ROOT / "tests"), **variables):
    """`paths` replace the checkout on the PYTHONPATH. The rest stays: it may hold dependencies."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    others = [path for path in inherited if path and Path(path).resolve() != ROOT]
    return os.environ | {"PYTHONPATH": os.pathsep.join([*map(str, paths), *others])} | variables


def run_python(*arguments, cwd=None, timeout=None, check=True, **settings):
    command, env = [sys.executable, *map(str, arguments)], environment(**settings)
    done = subprocess.run(
        command, cwd=cwd, env=env, timeout=timeout, capture_output=True, text=True, errors="replace"
    )
    assert not check or done.returncode == 0, done.stdout[-200:] + done.stderr[-3000:]
    return done


def run_forked(module, *arguments, cwd):
    """As `python -m` in `cwd`, but with slow libraries imported already. Gives its stderr."""
    import torch

    context = multiprocessing.get_context("forkserver")
    if not torch.cuda.is_available():  # importing these wakes CUDA, which a fork cannot then use
        context.set_forkserver_preload(["torch._dynamo", "mmengine.runner", "scipy.spatial"])
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        variables = environment(TMPDIR=str(cwd))
        process = context.Process(
            target=_run, args=([module, *arguments], cwd, variables, log.name)
        )
        process.start()
        process.join()
        errors = log.read()
    assert process.exitcode == 0, errors[-3000:]
    return errors


def _run(command, cwd, variables, log):
    os.dup2(os.open(log, os.O_WRONLY), 2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.chdir(cwd)
    os.environ.update(variables)
    tempfile.tempdir = None
    multiprocessing.set_start_method(None, force=True)
    sys.argv, sys.path = command, [str(cwd), *sys.path]
    runpy.run_module(command[0], run_name="__main__", alter_sys=True)


def cap_own_memory():
    """For the rest of this process's life. It needs Linux."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + MEMORY_CAP,) * 2)
