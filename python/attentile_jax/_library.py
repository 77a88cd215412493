"""Loads the shared library, gives XLA its handlers, and turns statuses into exceptions."""

import ctypes
import os
from pathlib import Path
from typing import Any

import jax

# The names of the custom calls. The second has a workspace as its last result.
TARGET, TARGET_WITH_WORKSPACE = "attentile", "attentile_with_workspace"
GPU_PLATFORM = "cuda"

_ERRORS: dict[int, type[Exception]] = {1: ValueError, 2: TypeError, 3: ValueError, 5: MemoryError}

_INSTALLED = Path(__file__).parents[1] / "attentile" / "libattentile.so"
_path = Path(os.environ.get("ATTENTILE_LIBRARY") or _INSTALLED)

try:
    _library = ctypes.CDLL(str(_path))
    _binding = ctypes.CDLL(str(_path.with_name("libattentile_jax.so")))
except OSError as error:
    raise ImportError(
        f"attentile_jax cannot load its library ({error}). Install the package with pip, "
        "or set ATTENTILE_LIBRARY to the path of a libattentile.so that you built, "
        "with libattentile_jax.so beside it."
    ) from error

_library.attentile_last_error.restype = _library.attentile_version.restype = ctypes.c_char_p

jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(_binding.attentile_jax_on_cpu), "cpu")
jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(_binding.attentile_jax_on_gpu), "CUDA")
jax.ffi.register_ffi_target(
    TARGET_WITH_WORKSPACE, jax.ffi.pycapsule(_binding.attentile_jax_with_workspace), "CUDA"
)


def gpus() -> list[int]:
    """The CUDA numbers of the devices that JAX uses in this process."""
    return [each.local_hardware_id for each in jax.local_devices() if each.platform == "gpu"]


def call(function: str, *arguments: Any) -> None:
    """Calls attentile_<function>, with the address of each argument that is not None."""
    pointers = (None if each is None else ctypes.byref(each) for each in arguments)
    if status := getattr(_library, f"attentile_{function}")(*pointers):
        raise _ERRORS.get(status, RuntimeError)(_library.attentile_last_error().decode())


def version() -> str:
    return str(_library.attentile_version().decode())
