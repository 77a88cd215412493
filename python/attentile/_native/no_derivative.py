"""Makes a backward pass raise where an operation has none, and never give zeros."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._errors import UnsupportedError
from attentile._native.operator import LIBRARY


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
        LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"attentile::{name}", fake, lib=LIBRARY)
    torch.library.register_autograd(
        "attentile::without_derivative", backward, setup_context=save, lib=LIBRARY
    )


_define_refusal()
