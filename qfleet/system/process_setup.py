"""Process-wide settings. Importing this module imports neither torch nor NumPy."""

import atexit
import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# The most that glibc raises its mmap threshold to by itself.
MAX_MMAP_THRESHOLD_BYTES = 32 << 20
TRIM_THRESHOLD_BYTES = 256 << 20

# Python's default is 10. Full collections make importing torch 20% slower.
COLLECTIONS_BETWEEN_FULL_COLLECTIONS = 100
# Torch uses all its threads for an operation on this many elements.
PARALLEL_ELEMENT_COUNT = 1 << 20

_is_claimed = False


def claim_process() -> None:
    """Declare that this process runs only qfleet, and apply the settings that need that.

    The command line and Ray's workers call it. `qfleet.train` does not, in its caller's.
    """
    global _is_claimed
    _is_claimed = True
    del sys.argv[1:]  # An environment may parse it.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # The user's modules come after all installed ones.
    gc.set_threshold(*gc.get_threshold()[:2], COLLECTIONS_BETWEEN_FULL_COLLECTIONS)
    atexit.register(_skip_final_collection)


def is_process_claimed() -> bool:
    """Return whether `claim_process` was called."""
    return _is_claimed


def configure_torch(thread_count: int) -> None:
    """Set torch's thread count, only for this thread unless the process is claimed, and tune it."""
    import torch

    from qfleet_core.acceleration.torch_internals import set_local_thread_count
    from qfleet_core.networks.torch_state import flush_denormals

    (torch.set_num_threads if _is_claimed else set_local_thread_count)(thread_count)
    with flush_denormals():  # New threads inherit it. This thread also runs environments.
        torch.zeros(PARALLEL_ELEMENT_COUNT if thread_count > 1 else 0, device="cpu").add_(1)
    # By default malloc returns a step's temporaries to the kernel, and the next step takes a page
    # fault on each of their pages.
    if _is_claimed and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, MAX_MMAP_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
    else:
        bytes(MAX_MMAP_THRESHOLD_BYTES - (1 << 20))  # Freeing a block raises both thresholds.


def has_usable_gpu() -> bool:
    """Return whether torch can use a GPU. A node may declare one although torch has no CUDA."""
    import torch

    return torch.cuda.is_available()


@contextmanager
def use_torch_threads(thread_count: int) -> Iterator[None]:
    """Apply `configure_torch` within this context."""
    import torch

    from qfleet_core.acceleration.torch_internals import set_local_thread_count

    previous_count = torch.get_num_threads()
    configure_torch(thread_count)
    try:
        yield
    finally:
        set_local_thread_count(previous_count)


def _skip_final_collection() -> None:
    """Save half a second at exit, unless Triton is loaded: it would then report leaks."""
    if "triton" not in sys.modules:
        gc.freeze()
