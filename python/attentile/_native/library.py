"""Loads the shared library and its binding, and turns their statuses into exceptions."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from attentile._errors import ArgumentError, ArgumentTypeError, UnsupportedError

_ERRORS: dict[int, type[Exception]] = {
    1: ArgumentError,
    2: ArgumentTypeError,
    3: UnsupportedError,
    5: MemoryError,
    -1: torch.OutOfMemoryError,
}

path = Path(os.environ.get("ATTENTILE_LIBRARY") or Path(__file__).parents[1] / "libattentile.so")

try:
    library = ctypes.CDLL(str(path))
    binding = ctypes.CDLL(str(path.with_name("libattentile_torch.so")))
except OSError as error:
    raise ImportError(
        f"attentile cannot load its library ({error}). Install the package with pip, "
        "or set ATTENTILE_LIBRARY to the path of a libattentile.so that you built, "
        "with libattentile_torch.so beside it."
    ) from error

for _function in (
    *(library.attentile_last_error, library.attentile_version),
    *(binding.attentile_torch_load, binding.attentile_torch_schemas),
):
    _function.restype = ctypes.c_char_p

if _missing := binding.attentile_torch_load():
    raise ImportError(
        f"attentile needs PyTorch 2.10 or later; {torch.__version__} fails at {_missing.decode()}"
    )

# The arguments and results of each operator, by its name.
SCHEMAS = {
    line[: line.index("(")]: line[line.index("(") :]
    for line in binding.attentile_torch_schemas().decode().splitlines()
}


def with_its_type(operator: Callable[..., Any], *arguments: Any) -> Any:
    """Calls an operator. PyTorch keeps the message of a kernel's error, but not its type."""
    try:
        return operator(*arguments)
    except (RuntimeError, ValueError) as error:
        kind = _ERRORS.get(binding.attentile_torch_status_of(str(error).encode()))
        if kind is None:
            raise
        raise kind(str(error)) from None


def version() -> str:
    return str(library.attentile_version().decode())


def info() -> dict[str, str]:
    """How the library was built and what it finds on this machine."""
    text = ctypes.c_char_p()
    if status := library.attentile_info(ctypes.byref(text)):
        raise _ERRORS.get(status, RuntimeError)(library.attentile_last_error().decode())
    lines = (line.partition(": ") for line in (text.value or b"").decode().splitlines())
    return {name: value for name, _, value in lines}


def kernel_families() -> list[str]:
    """The values of ATTENTILE_KERNEL that work on this machine."""
    return info()["kernels"].split()


def has_gpu() -> bool:
    """Whether PyTorch sees a GPU that this build has kernels for."""
    return torch.cuda.is_available() and any(name.startswith("sm") for name in kernel_families())
