"""Registers operators with PyTorch, and decides when a call may skip its dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

from attentile._errors import UnsupportedError
from attentile._native.entry import Entry, Options, Tensors
from attentile._storage import PLAIN_TYPES

_LIBRARY = torch.library.Library("attentile", "DEF")

_count_modes = torch._C._len_torch_dispatch_stack
_is_transforming = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing


def is_watched() -> bool:
    """Whether a mode, a transform, the tracer or the profiler must see every call."""
    return (
        _count_modes() > 0 or _is_transforming() or _is_tracing() or profiler._is_profiler_enabled
    )


def needs_dispatcher(tensors: Tensors) -> bool:
    """Whether a compiler, a mode, a subclass or the profiler must see the call as an operator.

    If not, going straight to the library saves most of the host's time.
    """
    if torch.compiler.is_compiling() or is_watched():
        return True
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN_TYPES or tensor.is_neg() or not torch._C._has_storage(tensor):
            return True
    return False


def refuse_tangents(operation: str, tensors: Tensors) -> None:
    """Forward-mode differentiation would otherwise take the result for a constant."""
    if forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    ):
        raise UnsupportedError(f"{operation}: forward-mode derivatives are not supported")


def define_operator(
    entry: Entry[Options],
    schema: str,
    split: Callable[..., tuple[Tensors, Options]],
    suffix: str = "",
) -> Any:
    """Makes an entry the operator attentile::<name><suffix>.

    `split` parts its tensors from its options. An operator cannot return None, so a result that is
    not wanted is an empty tensor.
    """
    returned: Callable[[Any], Any] = next if schema.endswith("-> Tensor") else tuple

    def run(*arguments: Any) -> Any:
        results = entry(*split(*arguments))
        return returned(arguments[0].new_empty(0) if each is None else each for each in results)

    def fake(*arguments: Any) -> Any:
        first, specs = arguments[0], entry.result_specs(*split(*arguments))
        return returned(first.new_empty(0) if spec is None else spec.empty(first) for spec in specs)

    # The results' strides follow the inputs', so a compiler must not choose those anew.
    tags = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    name = entry.name + suffix
    _LIBRARY.define(name + schema, tags=tags)
    for backend in ("CPU", "CUDA"):
        _LIBRARY.impl(name, run, backend)
    operator = getattr(torch.ops.attentile, name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    return operator


def define_out_operator(
    entry: Entry[Options], schema: str, split: Callable[..., tuple[Tensors, Options]]
) -> Any:
    """Makes an entry that writes to its last tensor the operator attentile::<name>_out."""

    def run(*arguments: Any) -> None:
        tensors, options = split(*arguments)
        entry(tensors, options)
        torch.autograd.graph.increment_version([each for each in tensors[-1:] if each is not None])

    name = f"{entry.name}_out"
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    for backend in ("CPU", "CUDA"):
        _LIBRARY.impl(name, run, backend)
    operator = getattr(torch.ops.attentile, name).default
    torch.library.register_fake(operator, lambda *arguments: None, lib=_LIBRARY)
    return operator


def define_derivative(
    operator: Any, save: Callable[..., None], backward: Callable[..., Sequence[Tensor | None]]
) -> None:
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_LIBRARY)


def refuse_second_derivative(operation: str, backward_operator: Any) -> None:
    def refuse(*_: Any) -> None:
        raise UnsupportedError(f"{operation}: second derivatives are not supported")

    torch.library.register_autograd(backward_operator, refuse, lib=_LIBRARY)


def without_derivative(operation: str, result: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """A copy of the result. A backward pass from it towards any of the sources raises."""
    copy: Tensor = torch.ops.attentile.without_derivative(result, sources, operation)
    return copy


def _define_refusal() -> None:
    """The refusal is an operator, as a compiler traces the backward pass before anyone runs it."""

    def refuse(_: Tensor, operation: str) -> None:
        raise UnsupportedError(
            f"{operation}: there is no backward pass, but an input needs a gradient; "
            "detach the inputs or the result"
        )

    def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.kinds, ctx.operation = [(x.shape, x.dtype) for x in inputs[1]], inputs[2]

    def backward(ctx: Any, given: Tensor) -> tuple[Any, ...]:
        never = torch.ops.attentile.refuse_derivative(given, ctx.operation)
        return None, [never.to(dtype).expand(shape) for shape, dtype in ctx.kinds], None

    def copy(result: Tensor, *_: Any) -> Tensor:
        return result.clone()

    for name, parameters, run, fake in (
        ("without_derivative", "Tensor result, Tensor[] sources", copy, copy),
        ("refuse_derivative", "Tensor gradient", refuse, lambda given, _: given.new_empty(())),
    ):
        schema = f"{name}({parameters}, str operation) -> Tensor"
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"attentile::{name}", fake, lib=_LIBRARY)
    define_derivative(torch.ops.attentile.without_derivative.default, save, backward)


_define_refusal()
