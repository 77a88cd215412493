"""Loads the shared library and turns its statuses into exceptions."""

import ctypes
import os
from pathlib import Path

import torch

from attentile._errors import ArgumentError, ArgumentTypeError, UnsupportedError

WORKSPACE_TOO_SMALL = 4
_ERRORS: dict[int, type[Exception]] = {
    1: ArgumentError,
    2: ArgumentTypeError,
    3: UnsupportedError,
    5: MemoryError,
}

path = Path(os.environ.get("ATTENTILE_LIBRARY") or Path(__file__).parents[1] / "libattentile.so")

try:
    library = ctypes.CDLL(str(path))
except OSError as error:
    raise ImportError(
        f"attentile cannot load its library ({error}). Install the package with pip, "
        "or set ATTENTILE_LIBRARY to the path of a libattentile.so that you built."
    ) from error

library.attentile_last_error.restype = ctypes.c_char_p
library.attentile_version.restype = ctypes.c_char_p


def check(status: int) -> None:
    """Raises this thread's latest failure, unless the status is success."""
    if status:
        raise _ERRORS.get(status, RuntimeError)(library.attentile_last_error().decode())


def version() -> str:
    return str(library.attentile_version().decode())


def info() -> dict[str, str]:
    """How the library was built and what it finds on this machine."""
    text = ctypes.c_char_p()
    check(library.attentile_info(ctypes.byref(text)))
    lines = (line.partition(": ") for line in (text.value or b"").decode().splitlines())
    return {name: value for name, _, value in lines}


def kernel_families() -> list[str]:
    """The values of ATTENTILE_KERNEL that work on this machine."""
    return info()["kernels"].split()


def has_gpu() -> bool:
    """Whether PyTorch sees a GPU that this build has kernels for."""
    return torch.cuda.is_available() and any(name.startswith("sm") for name in kernel_families())


def _address(function: object) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value  # type: ignore[arg-type]


def torch_function(name: str) -> int | None:
    """Looking it up through torch._C finds it in whichever libtorch_cpu that module has loaded."""
    return _address(getattr(ctypes.CDLL(torch._C.__file__), name))


# CPU kernels run on PyTorch's threads, since a second pool would fight them for the cores.
PARALLEL_FOR = _address(library.attentile_torch_parallel_for)
THREAD_POOL = torch_function("torch_parallel_for")
