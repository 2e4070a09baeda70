"""Finds the library that gives ONNX Runtime our ops. Nothing here may import torch."""

import runpy
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
_HOW_TO_BUILD = (
    "Release wheels have it. A source build needs ONNX Runtime's headers: install conda-forge's "
    "onnxruntime-cpp or unpack one of ONNX Runtime's releases, set ONNXRUNTIME_ROOT to that "
    "folder, and install mmsparse again (in a checkout: pip install -e .)."
)


def ort_library() -> str:
    """Finds `libmmsparse_ort.so`, which ONNX Runtime needs to run a sparse model.

    It works in a process that cannot import torch.

    Returns:
        The path, for `onnxruntime.SessionOptions.register_custom_ops_library`.

    Raises:
        ImportError: The library was not built, or the sources beside it have changed since.
    """
    library = PACKAGE / "libmmsparse_ort.so"
    if not library.exists():
        raise ImportError(f"{library.name} was not built. {_HOW_TO_BUILD}")
    if (PACKAGE / "ops" / "csrc" / "bind.cpp").exists():
        # Run by its path, since importing `mmsparse.ops` would import torch.
        digest = runpy.run_path(str(PACKAGE / "ops" / "source_digest.py"))["source_digest"]()
        if bytes.fromhex(digest) not in library.read_bytes():  # it is the library's build ID
            raise ImportError(f"{library.name} was built from other sources. {_HOW_TO_BUILD}")
    return str(library)
