import os
import platform

import pytest
from processes import run_python

PROGRAM = """
import ctypes, torch
from mmsparse.ops import KernelMap, sparse_conv

sparse_conv(torch.ones(1, 1), torch.ones(1, 1, 1), KernelMap(torch.zeros(1, 1).int(), 1))
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
start = libc.sbrk(None)
for block in [libc.malloc(20 << 20) for _ in range(8)]:
    libc.free(ctypes.c_void_p(block))
print((libc.sbrk(None) - start) >> 20)
"""


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or "LD_PRELOAD" in os.environ, reason="needs glibc's malloc"
)
@pytest.mark.parametrize("settings", [{}, {"MALLOC_TRIM_THRESHOLD_": "131072"}], ids=str)
def test_freed_memory_is_kept_unless_the_environment_says_otherwise(settings):
    kept_mib = int(run_python("-c", PROGRAM, **settings).stdout)
    assert kept_mib < 20 if settings else kept_mib > 100
