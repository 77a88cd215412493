"""The kernel families that tests run on.

The library says what each of them takes, by refusing the rest. That they go on taking what they
should is tested in tests/cpp/attention/capabilities_test.cpp.
"""

import contextlib
import platform
import re
from dataclasses import dataclass, replace

import pytest
import torch

from attentile._native import library
from support.emulator import EMULATED

HALF_TYPES = (torch.bfloat16, torch.float16)
ALL_TYPES = (torch.float32, *HALF_TYPES, torch.float64)

# A forced family's refusal, or that of a type or a width that no GPU kernel has.
_REFUSAL = re.compile(r"which declines: |takes this call: (q is float64|. has \d+ features)")


@dataclass(frozen=True)
class Family:
    name: str
    device: str
    kernel: str | None  # ATTENTILE_KERNEL; None leaves the choice to the library
    dtypes: tuple = ALL_TYPES  # those to draw from, in tests that choose one
    shared_kilobytes: int | None = None  # imitates a card with less shared memory
    gpu: bool = False  # whether GPU kernels run; the emulator's do so on the CPU's tensors

    @property
    def dtype(self):
        """The type for tests that are not about types."""
        return self.dtypes[0]

    @property
    def environment(self):
        return {"ATTENTILE_KERNEL": self.kernel, "ATTENTILE_SHARED_KB": self.shared_kilobytes}

    @property
    def available(self):
        if not (_HAS_GPU or EMULATED if self.gpu else not EMULATED):
            return False
        return self.kernel is None or self.kernel.replace("unfused", "sm80") in _AVAILABLE

    def declined(self, error):
        """Whether an error is the library's clear word that these kernels do not take the call."""
        unsupported = isinstance(error, ValueError) and isinstance(error, NotImplementedError)
        return self.gpu and unsupported and _REFUSAL.search(str(error)) is not None

    @contextlib.contextmanager
    def skip_if_declined(self):
        try:
            yield
        except NotImplementedError as error:
            if not self.declined(error):
                raise
            pytest.skip(str(error))


_AVAILABLE = library.kernel_families()
_HAS_GPU = library.has_gpu()
_VECTOR_SETS = ("neon",) if platform.machine() == "aarch64" else ("avx2", "avx512")

# These differ from avx512 in softmax attention on bfloat16 alone.
PAIRED = [Family(name, "cpu", name, dtypes=(torch.bfloat16,)) for name in ("avx512_bf16", "amx")]

_GPU = Family(
    "cuda", "cpu" if EMULATED else "cuda", None, gpu=True, dtypes=(*HALF_TYPES, torch.float32)
)

# What a user gets on each device.
UNFORCED = {"cpu": Family("cpu", "cpu", None), "cuda": _GPU}

FORCED = [
    *PAIRED,
    *(Family(name, "cpu", name) for name in ("baseline", *_VECTOR_SETS)),
    replace(_GPU, name="sm90", kernel="sm90", dtypes=HALF_TYPES),
    # These two have different first types, so that every test meets both of sm80's arithmetics.
    replace(_GPU, name="sm80", kernel="sm80", dtypes=(torch.float32, *HALF_TYPES)),
    replace(_GPU, name="sm80-99KB", kernel="sm80", shared_kilobytes=99),
]

# These kernels take only dense softmax attention.
UNFUSED = replace(_GPU, name="unfused", kernel="unfused", dtypes=(torch.float32, *HALF_TYPES))


def type_name(dtype):
    return str(dtype).removeprefix("torch.")


def each_type(dtypes=ALL_TYPES):
    return pytest.mark.parametrize("dtype", dtypes, ids=type_name)
