"""Whether PyTorch's BLAS, as it is set now, keeps this library's promises.

The binding then hands it each batched product whose tensors it can take as they lie.
"""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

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
