"""What each kernel family takes. This table decides whether a case expects values or a refusal."""

import math
import platform
from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest
import torch

from attentile._native import library
from support.emulator import EMULATED

HALF_TYPES = (torch.bfloat16, torch.float16)
ALL_TYPES = (torch.float32, *HALF_TYPES, torch.float64)


def _sm90_objections(features, options):
    bias, softcap = options.get("bias"), options.get("softcap")
    found = []
    if softcap and not 1e-20 <= softcap <= 256:
        found.append("softcap")
    if bias is not None and (bias.dim() == 0 or bias.shape[-1] == 1 or bias.stride(-1) == 0):
        found.append("bias broadcasts over the keys")
    if bias is not None and features > 128:
        found.append("128 with a bias")
    return found


@dataclass(frozen=True)
class Family:
    name: str
    device: str
    kernel: str | None  # ATTENTILE_KERNEL; None leaves the choice to the library
    dtypes: tuple = ALL_TYPES
    max_features: float = math.inf
    other_objections: Callable = lambda features, options: []
    differentiates_weights: bool = True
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
        return self.kernel is None or self.kernel in _AVAILABLE

    def objections(self, q, v, options):
        """A pattern for each reason that the family has to refuse the forward call."""
        if self.device == "cuda" and q.dtype == torch.float64:
            return []  # PyTorch's own operators take it
        features = max(q.shape[-1], v.shape[-1])
        found = self.other_objections(features, options)
        if q.dtype not in self.dtypes:
            found.append(type_name(q.dtype))
        if features > self.max_features:
            found.append("features; the limit is")
        return found

    def refuses_gradient_of_weights(self, q):
        return not self.differentiates_weights and q.dtype != torch.float64


_AVAILABLE = library.kernel_families()
_HAS_GPU = library.has_gpu()
_VECTOR_SETS = ("neon",) if platform.machine() == "aarch64" else ("avx2", "avx512")

_GPU = Family(
    "cuda",
    "cpu" if EMULATED else "cuda",
    None,
    gpu=True,
    dtypes=(*HALF_TYPES, torch.float32),
    max_features=512,
)

# What a user gets on each device.
UNFORCED = {"cpu": Family("cpu", "cpu", None), "cuda": _GPU}

FORCED = [
    *(Family(name, "cpu", name) for name in ("baseline", *_VECTOR_SETS)),
    replace(
        _GPU,
        name="sm90",
        kernel="sm90",
        dtypes=HALF_TYPES,
        max_features=256,
        other_objections=_sm90_objections,
        differentiates_weights=False,
    ),
    # These two have different first types, so that every test meets both of sm80's arithmetics.
    replace(_GPU, name="sm80", kernel="sm80", dtypes=(torch.float32, *HALF_TYPES)),
    replace(_GPU, name="sm80-99KB", kernel="sm80", shared_kilobytes=99),
]


def type_name(dtype):
    return str(dtype).removeprefix("torch.")


def each_type(dtypes=ALL_TYPES):
    return pytest.mark.parametrize("dtype", dtypes, ids=type_name)
