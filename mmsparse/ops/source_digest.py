"""Fingerprints the C++ sources, so that a stale build is noticed. `setup.py` runs this too."""

import hashlib
from pathlib import Path

CSRC = Path(__file__).resolve().parent / "csrc"


def source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(CSRC.rglob("*")):
        if path.suffix in (".h", ".cpp", ".cu", ".cuh"):
            digest.update(path.relative_to(CSRC).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:16]
