"""What programs ask MinkowskiEngine about the machine."""

import torch

from ... import __version__
from ...ops.ext_loader import ext
from .enums import GPUMemoryAllocatorType


def cuda_version() -> int:
    """That of our kernels, as 12080 for 12.8, or -1 without any."""
    return int(ext.cuda_version()) or -1


cudart_version = cuda_version


def is_cuda_available() -> bool:
    """Whether our CUDA kernels were built, and there is a GPU for them."""
    return cuda_version() > 0 and torch.cuda.is_available()


def get_gpu_memory_info() -> tuple[int, int]:
    """The free and the total bytes."""
    return torch.cuda.mem_get_info() if is_cuda_available() else (0, 0)


def set_gpu_allocator(backend: GPUMemoryAllocatorType) -> None:
    """Has no effect: all memory comes from torch."""
    GPUMemoryAllocatorType(backend)


set_memory_manager_backend = set_gpu_allocator


def print_diagnostics() -> None:
    """Prints the versions. `mmsparse doctor` says more."""
    print(f"mmsparse {__version__}, torch {torch.__version__}, CUDA {cuda_version()}")
