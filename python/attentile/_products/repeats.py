"""Repeats a call that went to BLAS without looking at its arguments again.

A small product takes a GPU less time than checking and planning it takes the host.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from attentile._attention.fallback import applies as falls_back
from attentile._native.shortcut import exact_key, is_plain, is_unusual
from attentile._products import blas
from attentile._products.axes import Dims
from attentile._storage import PLAIN_TYPES

_MOST_KEYS = 1024

_is_compiling = torch.compiler.is_compiling
_gemms: dict[Hashable, blas.Gemm] = {}


def _key(x: Any, y: Any, given: Hashable) -> Hashable:
    """None for a call that needs more than a product."""
    if type(x) not in PLAIN_TYPES or type(y) not in PLAIN_TYPES or is_unusual():
        return None
    if (x.requires_grad or y.requires_grad) and torch.is_grad_enabled():
        return None
    axes = exact_key(given)
    return axes, x.shape, x.stride(), x.dtype, y.shape, y.stride(), y.dtype, x.is_cuda, x.is_cpu


def run(x: Any, y: Any, given: Hashable) -> Tensor | None:
    """The product, or None if the call is no repeat. `given` holds the axes as they were passed."""
    if _is_compiling():
        return None
    try:
        gemm = _gemms.get(_key(x, y, given))
    except (ValueError, RuntimeError):  # axes of an odd type, or a tensor that has no strides
        return None
    return gemm.run(x, y) if gemm is not None and blas.suits((x, y)) else None


def learn(x: Tensor, y: Tensor, given: Hashable, dims: Dims) -> None:
    """For a call that has succeeded."""
    if _is_compiling() or not is_plain(given) or (key := _key(x, y, given)) is None:
        return
    if (gemm := blas.forward_gemm(x, y, dims)) and not falls_back(x):
        if len(_gemms) >= _MOST_KEYS:
            _gemms.clear()
        _gemms[key] = gemm
