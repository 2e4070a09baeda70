"""What `mmsparse export` does. The command, its files and `ort_library` are public."""

from .library import ort_library

__all__ = ["ort_library"]
