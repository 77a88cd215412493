"""Whether PyTorch's BLAS, as it is set now, keeps this library's promises.

The binding then hands it each batched product whose tensors it can take as they lie.
"""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attentile._native.operation import FAILURES, ordinary_device

_GPU_SETTINGS: Any = torch.backends.cuda.matmul
_CPU_SETTINGS: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
# Without one of these features of the processor, PyTorch leaves BLAS for a slow loop.
_CPU_FEATURES = {
    torch.bfloat16: {"avx512bw", "avx_ne_convert", "bf16"},
    torch.float16: {"avx512_fp16", "avx_ne_convert"},
}


@functools.cache
def _cpu_multiplies(dtype: torch.dtype) -> bool:
    features = _CPU_FEATURES[dtype].intersection(Path("/proc/cpuinfo").read_text().split())
    return bool(features and torch.backends.mkldnn.is_available())


def suits(x: Tensor) -> bool:
    dtype, gpu = x.dtype, x.is_cuda
    if gpu and torch.are_deterministic_algorithms_enabled():
        return False
    if dtype == torch.float32:
        return (_GPU_SETTINGS if gpu else _CPU_SETTINGS).fp32_precision in ("none", "ieee")
    if dtype not in _CPU_FEATURES:
        return dtype == torch.float64
    if gpu:
        return not (dtype == torch.float16 and _GPU_SETTINGS.allow_fp16_accumulation)
    return _cpu_multiplies(dtype)


def try_plain_product(x: Any, y: Any) -> Tensor | None:
    """`x @ y` for contiguous stacks of matrices that need no gradient, and otherwise None.

    A small product takes a GPU less time than the way through the operator takes the host.
    """
    try:
        if type(x) is not Tensor or type(y) is not Tensor or (device := ordinary_device(x)) is None:
            return None
        if not (x.dim() == y.dim() == 3 and x.shape[0] == y.shape[0]):
            return None
        if x.requires_grad or y.requires_grad or torch.is_autocast_enabled(device):
            return None
        for each in (x, y):
            starts_its_storage = each.is_contiguous() and not each.storage_offset()
            if not (starts_its_storage and 0 < each.nbytes <= each.untyped_storage().nbytes()):
                return None
        return torch.bmm(x, y) if suits(x) and x.device == y.device else None
    except FAILURES:  # the operator names what is wrong
        return None
