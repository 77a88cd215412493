"""Refuses a tensor whose storage has been freed or shrunk, as sharded training does to weights.

PyTorch keeps such a tensor's shape, and reading it would end the process.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._errors import ArgumentError
from attentile._layout import Spec

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def bytes_held(tensor: Tensor) -> int:
    """By its storage, from its first element on."""
    offset: Any = tensor.storage_offset()
    held: int = tensor.untyped_storage().nbytes() - offset * tensor.itemsize
    return held


def bytes_spanned(tensor: Spec) -> int:
    if 0 in tensor.shape:
        return 0
    steps = zip(tensor.shape, tensor.strides, strict=True)
    return (1 + sum([(size - 1) * stride for size, stride in steps])) * tensor.dtype.itemsize


def check_storage(operation: str, names: Sequence[str], tensors: Sequence[object]) -> None:
    """Passes over whatever is no plain tensor with a storage of its own."""
    if torch.compiler.is_compiling():
        return
    for name, tensor in zip(names, tensors, strict=True):
        if not isinstance(tensor, Tensor) or type(tensor) not in PLAIN_TYPES:
            continue
        if not torch._C._has_storage(tensor) or torch._is_functional_tensor(tensor):
            continue
        needed, held = bytes_spanned(Spec.of(tensor)), max(bytes_held(tensor), 0)
        if held < needed:
            raise ArgumentError(
                f"{operation}: {name} spans {needed} bytes and its storage holds {held} of them; "
                "expected a tensor whose storage has not been freed or shrunk"
            )
