"""Refuses a tensor whose storage has been freed or shrunk, as sharded training does to weights.

PyTorch keeps such a tensor's shape, and reading it would end the process. The binding checks what
it is given; this is for tensors that one of PyTorch's operators reads first.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from attentile._errors import ArgumentError

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def check_storage(operation: str, names: Sequence[str], tensors: Sequence[object]) -> None:
    """Passes over whatever is no plain tensor with a storage of its own."""
    if torch.compiler.is_compiling():
        return
    for name, tensor in zip(names, tensors, strict=True):
        if tensor is None or not isinstance(tensor, Tensor) or type(tensor) not in _PLAIN_TYPES:
            continue
        if torch.func.debug_unwrap(tensor, recurse=False) is not tensor:  # quicker than raising
            continue
        try:
            held = (
                tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.itemsize
            )
        except NotImplementedError:  # it wraps another, as under vmap
            continue
        if held >= tensor.nbytes and tensor.is_contiguous():
            continue
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        needed = (1 + sum([(size - 1) * stride for size, stride in steps])) * tensor.itemsize
        if held < needed and tensor.numel() > 0:
            raise ArgumentError(
                f"{operation}: {name} spans {needed} bytes and its storage holds {max(held, 0)} of "
                "them; expected a tensor whose storage has not been freed or shrunk"
            )
