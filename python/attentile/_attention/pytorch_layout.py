"""The strides of PyTorch's result, on which its callers' `view` may rely.

They depend on its back end. Flash attention and cuDNN follow q, as we do. The memory-efficient
kernel, which takes the GPU's calls in float32 or with many features, puts tokens before heads. The
unfused back end takes the rest, and its result is contiguous. Flash attention pads rows that are no
multiple of 16 bytes, and keeps the axes of a contiguous result then.
"""

import torch
from torch import Tensor

from attentile._arguments import is_dtensor

_FLASH_FEATURES = 256


def in_pytorchs_layout(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, fused: bool
) -> Tensor:
    """`fused` is false if something else keeps the call from PyTorch's fused kernels."""
    if type(out) is not Tensor and (out.is_nested or is_dtensor(out)):
        return out
    of_q, of_k, of_v = q.shape, k.shape, v.shape
    if not (
        fused
        and len(of_q) == len(of_k) == len(of_v) == 4
        and of_q[0] == of_k[0] == of_v[0]
        and q.stride(3) == k.stride(3) == v.stride(3) == 1
    ):
        return out.contiguous()
    if not q.is_cuda:
        flash = of_q[3] == of_v[3] and (mask is None or mask.dim() % 2 == 0)
        return out if flash else out.contiguous()
    size = out.element_size()
    aligned = of_q[3] * size % 16 == 0 and of_v[3] * size % 16 == 0
    if aligned and size == 2 and of_q[3] <= _FLASH_FEATURES and of_v[3] <= _FLASH_FEATURES:
        return out
    if aligned and of_q[1] == of_k[1] and out.dtype != torch.float64:
        return out.transpose(1, 2).contiguous().transpose(1, 2)
    return out.contiguous()
