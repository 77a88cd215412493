"""The one `autograd.Function` that `torch.func` can transform, and the simplest steps it runs."""

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile._errors import UnsupportedError
from attentile._native.batched_gradients import apply_function
from attentile._native.operator import Tensors


class Shared(NamedTuple):
    """An output of `Step.map` that is the same for every item, and has no axis for them."""

    tensor: Tensor


class Step:
    """A function of tensors. Any input, output, gradient or tangent may be None."""

    def run(self, inputs: Tensors) -> Sequence[Any]:
        """Every transform has been taken off the inputs."""
        raise NotImplementedError

    def map(self, size: int, inputs: Tensors, mapped: Sequence[bool]) -> Sequence[Any]:
        """The items lie along the first axis of each input that is mapped, and of every output."""
        raise NotImplementedError

    def constants(self, inputs: Tensors, outputs: Tensors) -> Sequence[bool]:
        """Which floating-point outputs have no derivative."""
        return [False] * len(outputs)

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs

    def backward(self, saved: Tensors, needed: Sequence[bool], given: Tensors, /) -> Sequence[Any]:
        raise NotImplementedError

    def tangents(self, saved: Tensors, moved: Tensors) -> Sequence[Any]:
        """It may only apply steps: an outer `jvp` would not see PyTorch's own operators here."""
        raise NotImplementedError


def apply(step: Step, *inputs: Any) -> Sequence[Any]:
    outputs: Sequence[Any] = apply_function(_Function, step, *inputs)
    return outputs


def is_functionalizing(error: RuntimeError) -> bool:
    """Whether `apply` has met `functionalize`, the one transform that takes no Function."""
    return "Functionalize rule for custom_function_call" in str(error)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Any, ...]:
        return tuple(arguments[0].run(arguments[1:]))

    @staticmethod
    def setup_context(ctx: Any, arguments: Sequence[Any], outputs: Tensors) -> None:
        ctx.step, inputs = arguments[0], arguments[1:]
        ctx.types = [None if x is None else x.dtype for x in inputs]
        saved = ctx.step.save(inputs, outputs)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)
        constants = ctx.step.constants(inputs, outputs)
        ctx.mark_non_differentiable(
            *(x for x, each in zip(outputs, constants, strict=True) if each and x is not None)
        )
        ctx.outlines = [
            None if each or x is None or not x.is_floating_point() else (x.shape, x.dtype, x.device)
            for x, each in zip(outputs, constants, strict=True)
        ]

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        needed, found = ctx.needs_input_grad[1:], ()
        if any(x is not None for x in given) or isinstance(ctx.step, Refusal):
            found = ctx.step.backward(ctx.saved_tensors, needed, given)
        return None, *(
            found[i] if each and i < len(found) else None for i, each in enumerate(needed)
        )

    @staticmethod
    def jvp(ctx: Any, _: None, *moved: Any) -> tuple[Any, ...]:
        found = ctx.step.tangents(ctx.saved_tensors, tuple(map(as_type, moved, ctx.types)))
        tangents: list[Any] = [None] * len(ctx.outlines)
        for i, outline in enumerate(ctx.outlines):
            if outline is not None and i < len(found) and found[i] is not None:
                tangents[i] = found[i]
            elif outline is not None:
                tangents[i] = torch.zeros(outline[0], dtype=outline[1], device=outline[2])
        return tuple(tangents)

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], step: Step, *inputs: Any) -> tuple[Any, Any]:
        first = [x if d is None else x.movedim(d, 0) for x, d in zip(inputs, dims[1:], strict=True)]
        outputs = step.map(info.batch_size, first, [each is not None for each in dims[1:]])
        return (
            tuple(x.tensor if isinstance(x, Shared) else x for x in outputs),
            tuple(0 if isinstance(x, Tensor) else None for x in outputs),
        )


# Every `apply` asks for it.
_Function.forward.__signature__ = inspect.signature(_Function.forward)  # type: ignore[attr-defined]


def total(count: int, *parts: Sequence[Any]) -> list[Any]:
    """The sums of the parts' first `count` entries, where None counts as zeros."""

    def add(a: Any, b: Any) -> Any:
        return b if a is None else a if b is None else apply(_Sum(), a, b)[0]

    return [functools.reduce(add, [each[i] for each in parts], None) for i in range(count)]


class _Sum(Step):
    """Of two tensors of one shape."""

    def run(self, inputs: Tensors) -> Sequence[Any]:
        return [inputs[0] + inputs[1]]

    def map(self, size: int, inputs: Tensors, mapped: Sequence[bool]) -> Sequence[Any]:
        return [inputs[0] + inputs[1]]

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return ()

    def backward(self, saved: Tensors, needed: Sequence[bool], given: Tensors) -> Sequence[Any]:
        return given[0], given[0]

    def tangents(self, saved: Tensors, moved: Tensors) -> Sequence[Any]:
        return total(1, moved[:1], moved[1:])


def as_type(tangent: Any, dtype: Any) -> Any:
    """A tangent may have another type than its tensor, as after `layer_norm` in mixed precision."""
    return tangent if tangent is None or tangent.dtype is dtype else apply(_Cast(dtype), tangent)[0]


@dataclasses.dataclass(frozen=True)
class _Cast(Step):
    dtype: torch.dtype

    def run(self, inputs: Tensors) -> Sequence[Any]:
        return [inputs[0].to(self.dtype)]

    def map(self, size: int, inputs: Tensors, mapped: Sequence[bool]) -> Sequence[Any]:
        return apply(self, *inputs)

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return ()

    def backward(self, saved: Tensors, needed: Sequence[bool], given: Tensors) -> Sequence[Any]:
        return given  # autograd casts it

    def tangents(self, saved: Tensors, moved: Tensors) -> Sequence[Any]:
        return apply(self, *moved)


@dataclasses.dataclass(frozen=True)
class Refusal(Step):
    """Gives its inputs back. It raises if, and only if, a derivative is needed through them."""

    message: str

    def run(self, inputs: Tensors) -> Sequence[Any]:
        return [None if x is None else x.detach() for x in inputs]

    def map(self, size: int, inputs: Tensors, mapped: Sequence[bool]) -> Sequence[Any]:
        outputs = zip(apply(self, *inputs), mapped, strict=True)
        return [x if each or x is None else Shared(x) for x, each in outputs]

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return ()

    def backward(self, saved: Tensors, needed: Sequence[bool], given: Tensors) -> Sequence[Any]:
        raise UnsupportedError(self.message)

    def tangents(self, saved: Tensors, moved: Tensors) -> Sequence[Any]:
        raise UnsupportedError(self.message)
