"""How the commands report faults."""

import os
import sys
import warnings
from collections.abc import Callable


def guarded(command: Callable[[], int | None], debug: bool = False) -> int:
    """Runs `command` and gives an exit status, with faults that a user can mend as one message."""
    plain = warnings.formatwarning
    if not debug:
        warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"  # type: ignore[assignment]
    try:
        return command() or 0
    except KeyboardInterrupt as stop:
        print(f"stopped {stop}".strip(), file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `mmsparse ops | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if debug or not _is_mendable(error):
            raise
        print(f"error: {describe(error)}", file=sys.stderr)
        return 1
    finally:
        warnings.formatwarning = plain


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return "out of memory" if _is_out_of_memory(error) else str(error)


def _is_out_of_memory(error: Exception) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or "DefaultCPUAllocator: " in str(error)


def _is_mendable(error: Exception) -> bool:
    torch = sys.modules.get("torch")
    if _is_out_of_memory(error) or (torch and isinstance(error, torch.cuda.OutOfMemoryError)):
        return True
    return isinstance(error, FloatingPointError | ImportError | OSError | ValueError)
