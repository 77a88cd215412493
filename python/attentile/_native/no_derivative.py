"""Makes a backward pass raise where an operation has none, and never give zeros."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import is_dtensor, refuse_tangents
from attentile._errors import UnsupportedError
from attentile._native.operator import LIBRARY, Operator, as_tuple
from attentile._native.passes import is_transformed, no_backward_pass
from attentile._native.steps import Refusal, apply


def without_derivative(operation: str, result: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """A copy of the result. A backward pass from it towards any of the sources raises."""
    if not torch.compiler.is_compiling() and (
        is_dtensor(result) or is_transformed([result, *sources])
    ):
        refused = apply(Refusal(no_backward_pass(operation)), result, *sources)[0]
        return refused.clone()  # type: ignore[no-any-return]
    copy: Tensor = torch.ops.attentile.without_derivative(result, sources, operation)
    return copy


def needing_gradients(arguments: Sequence[Any]) -> list[Tensor]:
    given = arguments if torch.is_grad_enabled() else ()
    return [x for x in given if isinstance(x, Tensor) and x.requires_grad]


def refuse_backward(operator: Operator, label: str) -> None:
    """For transformed and exported calls, whose gradients PyTorch would warn of and drop.

    `register_autograd` does not take an operator that writes to its arguments.
    """

    def run(keys: Any, *arguments: Any) -> Any:
        below_autograd = keys.remove(keys.highestPriorityTypeId())
        refuse_tangents(label, arguments[: len(operator.tensor_names)])
        sources = needing_gradients(arguments)
        if not sources:
            return operator.traced.redispatch(below_autograd, *arguments)
        with torch.no_grad():
            results = as_tuple(operator.traced.redispatch(below_autograd, *arguments))
        return operator.as_returned(
            [without_derivative(label, x, sources) if torch.is_tensor(x) else x for x in results]
        )

    LIBRARY.impl(operator.name, run, "Autograd", with_keyset=True)


def _define_refusal() -> None:
    """The refusal is an operator, as a compiler traces the backward pass before anyone runs it."""

    def refuse(_: Tensor, operation: str) -> None:
        raise UnsupportedError(no_backward_pass(operation))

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
