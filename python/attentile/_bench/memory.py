"""The most memory that a call holds at once."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SMALLEST_COUNTED, _GLIBC_LARGEST = 64 << 10, 32 << 20


def peak_bytes(call: Callable[[], Any], device: torch.device) -> int:
    """Beyond what was in use before, and with the call's results. On the CPU it counts pages."""
    gc.collect()  # or garbage that is freed during the call would hide what it takes
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    # Makes malloc return what is freed to the system, so that the resident pages are those in use.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _SMALLEST_COUNTED)
    libc.mallopt(_M_TRIM_THRESHOLD, _SMALLEST_COUNTED)
    bytes(2 * _SMALLEST_COUNTED)  # malloc_trim leaves the top of a second arena to a large free
    libc.malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _high_water_mark()
        call()
        return _high_water_mark() - before
    finally:
        libc.mallopt(_M_MMAP_THRESHOLD, _GLIBC_LARGEST)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _GLIBC_LARGEST)


def _high_water_mark() -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) << 10
