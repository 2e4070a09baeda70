"""Overriding which kernels run, for tests and benchmarks."""

import contextlib
from collections.abc import Iterator

from ..ext_loader import ext


@contextlib.contextmanager
def force_kernels(cpu: str | None = None, cuda: str | None = None) -> Iterator[None]:
    """Makes all threads use the named kernels within a `with` block, for tests and benchmarks.

    Args:
        cpu: "auto", "baseline", "avx2" or "avx512". None keeps the present choice.
        cuda: "auto", "mma" (no wgmma, as on cards other than Hopper), "geforce" (mma, with the
            plain float32 products and 99 KiB of shared memory of sm_86, 89 and 120) or "turing"
            (mma, within the 64 KiB that sm_75 has). None keeps the present choice.

    Yields:
        Nothing. The earlier choice returns when the block ends.
    """
    before = ext.selected_kernels()
    ext.select_kernels(cpu or before[0], cuda or before[1])
    try:
        yield
    finally:
        ext.select_kernels(*before)
