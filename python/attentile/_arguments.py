"""Turns Python arguments into what the C API can express. The library checks their meaning."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._dispatch import refuse_tangents
from attentile._errors import ArgumentError, ArgumentTypeError
from attentile._storage import check_storage

_INT64_LIMIT = 1 << 63


def is_causal_bias(value: object) -> bool:
    # By name, because importing the class's module loads all of torch.compile.
    return type(value).__name__ == "CausalBias"


def check_tensors(
    operation: str, names: Sequence[str], values: Sequence[object], required: int
) -> None:
    """Each value must be a dense tensor. All but the first `required` may be None."""
    for index, value in enumerate(values):
        if value is None and index >= required:
            continue
        if not isinstance(value, Tensor):
            problem = f"is of type {type(value).__name__}; expected a tensor"
        elif value.is_nested or value.layout != torch.strided:
            kind = "nested" if value.is_nested else value.layout
            problem = f"is a {kind} tensor; expected a dense one"
        elif is_causal_bias(value):
            problem = "is a CausalBias, which holds no values; expected a dense tensor"
        else:
            continue
        raise ArgumentTypeError(f"{operation}: {names[index]} {problem}")
    # Otherwise the first to read them is an Entry, which checks for itself.
    if torch._C._is_any_autocast_enabled():
        check_storage(operation, names, values)


def real(operation: str, name: str, value: Any) -> float:
    """Never -0.0, which as the key of a remembered call would be taken for 0.0."""
    return (value if type(value) is float else signed_real(operation, name, value)) + 0.0


def signed_real(operation: str, name: str, value: Any) -> float:
    if isinstance(value, (float, numbers.Real, torch.SymFloat, torch.SymInt)):
        return float(value)
    # PyTorch's functions take a tensor of no axes for a number, unless it needs a gradient.
    if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:
        refuse_tangents(operation, (value,))
        check_storage(operation, (name,), (value,))
        return float(value)
    raise ArgumentTypeError(
        f"{operation}: {name} is of type {type(value).__name__}; expected a number"
    )


def integer(operation: str, name: str, value: Any) -> int:
    if type(value) is not int:
        if isinstance(value, torch.SymInt):
            return value  # type: ignore[return-value]
        if not isinstance(value, numbers.Integral):
            raise ArgumentTypeError(
                f"{operation}: {name} is of type {type(value).__name__}; expected an integer"
            )
        value = int(value)
    if not -_INT64_LIMIT <= value < _INT64_LIMIT:
        raise ArgumentError(f"{operation}: {name} is {value}; it must fit in 64 bits")
    return value  # type: ignore[no-any-return]


def autocast_type(tensor: Tensor) -> torch.dtype | None:
    """The type that autocast wants on the tensor's device, or None if it is off."""
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts as autocast does, which leaves float64 and integers alone."""
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if eligible else tensor
