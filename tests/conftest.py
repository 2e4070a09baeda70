import contextlib
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from project_files import SHARED

from mmsparse.ops import force_kernels

BROWSERS = ("chromium", "chromium-browser", "chromium-headless-shell", "google-chrome")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return "cuda"


@pytest.fixture
def compiler():
    """A fresh torch.compile."""
    if torch.__version__ < "2.11":
        pytest.skip("tracing needs torch 2.11")
    torch.compiler.reset()


@pytest.fixture(scope="session")
def shared():
    """Finds a file of the reference material beside the checkout, or skips the test."""

    def find(relative):
        if not (SHARED / relative).exists():
            pytest.skip(f"../shared/{relative} is absent")
        return SHARED / relative

    return find


@pytest.fixture
def kitti_scan(shared):
    path = shared("data/kitti/training/velodyne_reduced/000008.bin")
    return np.fromfile(path, np.float32).reshape(-1, 4)


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(autouse=True)
def cache(caches, monkeypatch):
    """An empty cache for each test, outside its `tmp_path` and in place of the user's."""
    folder = tempfile.mkdtemp(dir=caches)
    monkeypatch.setenv("MMSPARSE_CACHE", folder)
    return Path(folder)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(
    params=["baseline", "avx2", "avx512"]
    + [
        pytest.param(f"cuda-{family}", marks=needs_gpu)
        for family in ("auto", "mma", "geforce", "turing")
    ]
)
def kernel_device(request):
    """A device, with each of its kernel families forced in turn."""
    family = request.param.removeprefix("cuda-")
    on_cpu = family == request.param
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(force_kernels(**{"cpu" if on_cpu else "cuda": family}))
        except ValueError as error:
            pytest.skip(str(error))
        yield "cpu" if on_cpu else "cuda"


@pytest.fixture(autouse=True)
def exact_dense_convolution():
    """Dense layers serve as oracles, and cuDNN would round them to TF32."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def new_memory_holds_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*[dD]eterministic")
        yield
    torch.use_deterministic_algorithms(False)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests that use a GPU, for `pytest -m gpu`."""
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if "gpu" in item.fixturenames or any(str(one).startswith("cuda") for one in parameters):
            item.add_marker("gpu")


@pytest.fixture(scope="module")
def browser():
    """Chromium. Without one the test skips, or fails if MMSPARSE_TEST_BROWSER is 1."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        programs = [*BROWSERS, playwright.chromium.executable_path]
        if (program := next(filter(None, map(shutil.which, programs)), None)) is None:
            give_up = pytest.fail if os.environ.get("MMSPARSE_TEST_BROWSER") == "1" else pytest.skip
            give_up("no browser: install Chromium, or run `playwright install chromium`")
        yield playwright.chromium.launch(executable_path=program)
