"""Turns Python arguments into what the C API can express. The library checks their meaning."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attentile._errors import ArgumentError, ArgumentTypeError, UnsupportedError
from attentile._storage import check_storage

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_RANK = 8
MATRICES = ("...", "rows", "columns")
HEADS_OF_TOKENS = ("...", "heads", "tokens", "features")
_INT64_LIMIT = 1 << 63
_TYPE_NAMES = (
    "float32",
    "float16",
    "bfloat16",
    "float64",
    "bool",
    "int32",
    "int64",
    "float8_e4m3fn",
)
_TYPES = tuple(getattr(torch, name) for name in _TYPE_NAMES)


def is_causal_bias(value: object) -> bool:
    # By name, because importing the class's module loads all of torch.compile.
    return type(value).__name__ == "CausalBias"


def is_dtensor(value: object) -> bool:
    return type(value).__name__ == "DTensor"  # likewise


def is_jagged(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.jagged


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


def check_axes(operation: str, axes: Sequence[str], **tensors: Any) -> None:
    """Each must be a dense tensor with these axes, of which a first "..." stands for any number."""
    check_tensors(operation, list(tensors), list(tensors.values()), required=len(tensors))
    for name, tensor in tensors.items():
        if tensor.dim() < len(axes) - 1 if axes[0] == "..." else tensor.dim() != len(axes):
            raise ArgumentError(
                f"{operation}: {name} has shape {list(tensor.shape)}; expected [{', '.join(axes)}]"
            )


def check_devices(operation: str, names: Sequence[str], tensors: Sequence[Any]) -> None:
    for index, tensor in enumerate(tensors):
        if tensor is not None and tensor.device != tensors[0].device:
            raise ArgumentError(
                f"{operation}: {names[index]} is on {tensor.device} and {names[0]} is on "
                f"{tensors[0].device}; all tensors must be on one device"
            )


def check_call(
    operation: str, names: Sequence[str], tensors: Sequence[Any], optional: Sequence[bool]
) -> None:
    """Refuses what the library cannot be given, and what PyTorch would crash on."""
    for index, tensor in enumerate(tensors):
        check_tensors(operation, [names[index]], [tensor], required=not optional[index])
        if tensor is not None and tensor.dtype not in _TYPES:
            raise ArgumentTypeError(
                f"{operation}: {names[index]} has type {tensor.dtype}; "
                f"attentile knows {', '.join(_TYPE_NAMES)}"
            )
    check_devices(operation, names, tensors)
    check_storage(operation, names, tensors)


def needs_gradient(tensors: Sequence[Any]) -> bool:
    for tensor in tensors:  # noqa: SIM110 - any() takes three times as long
        if tensor is not None and tensor.requires_grad:
            return True
    return False


def refuse_tangents(operation: str, tensors: Sequence[Any]) -> None:
    """Forward-mode differentiation would otherwise take the result for a constant."""
    if getattr(forward_ad, "_current_level", 0) >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    ):
        raise UnsupportedError(f"{operation}: forward-mode derivatives are not supported")


def real(operation: str, name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, (float, numbers.Real, torch.SymFloat, torch.SymInt)):
        return float(value)
    # PyTorch's functions take a tensor of no axes for a number, unless it needs a gradient.
    if isinstance(value, Tensor) and value.dim() == 0 and not _is_tracked(value):
        refuse_tangents(operation, (value,))
        check_storage(operation, (name,), (value,))
        return float(value)
    raise ArgumentTypeError(
        f"{operation}: {name} is of type {type(value).__name__}; expected a number"
    )


def _is_tracked(x: Tensor) -> bool:
    """Whether it needs a gradient, even if only outside the innermost transform."""
    if x.requires_grad or torch.compiler.is_compiling():
        return x.requires_grad
    inner = torch.func.debug_unwrap(x, recurse=False)
    return inner is not x and _is_tracked(inner)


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


def pair(operation: str, name: str, value: Any, meaning: str = "(left, right)") -> Sequence[Any]:
    if isinstance(value, (tuple, list)) and len(value) == 2:
        return value
    raise ArgumentTypeError(f"{operation}: {name} is {value!r}; expected a pair {meaning}")


def autocast_type(tensor: Tensor) -> torch.dtype | None:
    """The type that autocast wants on the tensor's device, or None if it is off."""
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def autocast(tensor: Any, dtype: torch.dtype) -> Any:
    """Casts as autocast does, which leaves float64 and integers alone. None stays None."""
    if tensor is None or tensor.dtype in (dtype, torch.float64) or not tensor.is_floating_point():
        return tensor
    return tensor.to(dtype)


def autocast_unless_float32(tensor: Any, dtype: torch.dtype) -> Any:
    """For an input that the kernels take in float32 too, where rounding would lose accuracy."""
    return tensor if tensor is None or tensor.dtype == torch.float32 else autocast(tensor, dtype)


def outside_graphs(function: Function) -> Function:
    """As torch.compiler.disable, which would load all of torch.compile on import."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        compiling = torch.compiler.is_compiling()
        return (torch.compiler.disable(function) if compiling else function)(*args, **kwargs)

    return run  # type: ignore[return-value]
