"""The compiled code that the tests use, and the emulator's place in them."""

import ctypes
import functools
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import jax

ROOT = Path(__file__).parents[2]


def compiled(source, *flags):
    """Loads a C++ file as a shared library."""
    with tempfile.TemporaryDirectory() as folder:
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", *flags]
        subprocess.run([*command, source, "-o", f"{folder}/test.so"], check=True)
        return ctypes.CDLL(f"{folder}/test.so")


@functools.cache
def mock_gpu():
    includes = (f"-I{jax.ffi.include_dir()}", f"-I{ROOT}/bindings/jax")
    return compiled(Path(__file__).with_name("mock_gpu.cpp"), "-fpermissive", "-w", *includes)


def _info():
    package = Path(importlib.util.find_spec("attentile_jax").origin).parents[1] / "attentile"
    library = ctypes.CDLL(os.environ.get("ATTENTILE_LIBRARY") or package / "libattentile.so")
    text = ctypes.c_char_p()
    assert library.attentile_info(ctypes.byref(text)) == 0
    return dict(line.split(": ", 1) for line in text.value.decode().splitlines())


INFO = _info()
EMULATED = INFO.get("cuda:0", "").startswith("emulator")


def import_for_the_emulator():
    """XLA's CPU client then calls the GPU's handlers, through the mock."""
    register = jax.ffi.register_ffi_target
    with mock.patch("jax.ffi.register_ffi_target"):
        from attentile_jax import _library
    targets = {"on_gpu": _library.TARGET, "with_workspace": _library.TARGET_WITH_WORKSPACE}
    for name, target in targets.items():
        handler = ctypes.cast(getattr(_library._binding, f"attentile_jax_{name}"), ctypes.c_void_p)
        ctypes.c_void_p.in_dll(mock_gpu(), name).value = handler.value
        register(target, jax.ffi.pycapsule(getattr(mock_gpu(), f"mock_{name}")), "cpu")
    _library.GPU_PLATFORM, _library.gpus = "cpu", lambda: [0]
