"""Python in a process of its own, which imports this checkout and the tests' helpers."""

import os
import resource
import subprocess
import sys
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


def cap_own_memory():
    """For the rest of this process's life. It needs Linux."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + MEMORY_CAP,) * 2)
