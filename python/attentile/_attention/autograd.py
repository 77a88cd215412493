"""Runs attention with its derivative: as an operator, or directly where nothing is watching."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._attention import entries
from attentile._attention.entries import Backward, Forward, Inputs, Options, differentiable_of
from attentile._dispatch import (
    define_derivative,
    define_operator,
    needs_dispatcher,
    refuse_second_derivative,
)
from attentile._native.entry import Entry, Tensors

OPTION_SCHEMA = (
    "float? scale, float dropout_p, bool causal, SymInt? query_offset, SymInt? window_left, "
    "SymInt? window_right, float softcap, bool? deterministic, bool return_lse, bool return_weights"
)


class Passes:
    """The two passes of dense or of packed attention.

    The inputs and options of both are named tuples that begin as `Inputs` and `Options` do.
    """

    def __init__(
        self,
        forward: Entry[Forward],
        backward: Entry[Backward],
        input_names: Sequence[str],
        make_options: Callable[..., Any],
        option_schema: str,
    ) -> None:
        self.forward = forward
        self._backward = backward
        self._input_count = len(input_names)
        self._make_options = make_options
        inputs = ", ".join(
            f"Tensor{'' if name in ('q', 'k', 'v') else '?'} {name}" for name in input_names
        )
        self._forward_operator = define_operator(
            forward,
            f"({inputs}, {option_schema}) -> (Tensor, Tensor, Tensor, Tensor)",
            self._split_forward,
        )
        self._backward_operator = define_operator(
            backward,
            f"({inputs}, Tensor out, Tensor row_stats, Tensor grad_out, Tensor? grad_lse, "
            f"Tensor? grad_weights, {option_schema}, bool[] wanted) "
            "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
            self._split_backward,
        )
        define_derivative(self._forward_operator, self._save_for_operator, self._operator_gradients)
        refuse_second_derivative(forward.name, self._backward_operator)

    def run(self, inputs: Tensors, options: Any) -> Sequence[Any]:
        """Returns out, lse and weights. Those that the options do not ask for are of no use."""
        if needs_dispatcher(inputs):
            return self._forward_operator(*inputs, *options)[:3]  # type: ignore[no-any-return]
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
            return _apply(*inputs, options, self)  # type: ignore[no-any-return]
        return self.forward(inputs, Forward(options, False))[:3]

    def explain(self, inputs: Any, options: Any) -> list[str]:
        """The library's description of the forward pass, and of the backward if there is one."""
        wanted = tuple(
            torch.is_grad_enabled() and tensor is not None and tensor.requires_grad
            for tensor in differentiable_of(inputs)
        )
        call = Forward(options, any(wanted))
        texts = [self.forward.explain(inputs, call)]
        if any(wanted):
            out, lse, weights, row_stats = (
                None if spec is None else spec.empty(inputs.q)
                for spec in self.forward.result_specs(inputs, call)
            )
            tensors = (*inputs, out, row_stats, out, lse, weights)
            texts.append(self._backward.explain(tensors, _backward_call(options, wanted)))
        return texts

    def gradients(self, ctx: Any, grad_out: Tensor | None, *others: Any) -> tuple[Any, ...]:
        """The gradient of each argument of the forward call, or None where it is not needed."""
        saved = ctx.saved_tensors
        if grad_out is None:
            grad_out = torch.zeros_like(saved[self._input_count])
        tensors = (*saved, grad_out, *others)
        needed = ctx.needs_input_grad
        wanted = differentiable_of(needed)
        if not any(wanted):
            return (None,) * len(needed)
        # Under create_graph the operator leaves a node that refuses a second derivative.
        if torch.is_grad_enabled() or needs_dispatcher(tensors):
            results = self._backward_operator(*tensors, *ctx.options, wanted)
            found = [each if want else None for each, want in zip(results, wanted, strict=True)]
        else:
            found = self._backward(tensors, _backward_call(ctx.options, wanted))
        return entries.at_their_inputs(found, len(needed))

    def _split_forward(self, *arguments: Any) -> tuple[Tensors, Forward]:
        options = self._make_options(*arguments[self._input_count :])
        return arguments[: self._input_count], Forward(options, True)

    def _split_backward(self, *arguments: Any) -> tuple[Tensors, Backward]:
        tensors = self._input_count + len(entries.BACKWARD_INPUTS)
        options = self._make_options(*arguments[tensors:-1])
        return arguments[:tensors], _backward_call(options, arguments[-1])

    def _save_for_operator(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        tensors, (options, _) = self._split_forward(*inputs)
        _save(ctx, tensors, options, output)
        used = (True, options.return_lse, options.return_weights, False)
        ctx.mark_non_differentiable(*(each for i, each in enumerate(output) if not used[i]))

    def _operator_gradients(
        self, ctx: Any, grad_out: Any, grad_lse: Any, grad_weights: Any, _: Any
    ) -> tuple[Any, ...]:
        return self.gradients(
            ctx,
            grad_out,
            grad_lse if ctx.options.return_lse else None,
            grad_weights if ctx.options.return_weights else None,
        )


def _backward_call(options: Options, wanted: Sequence[bool]) -> Backward:
    # As in PyTorch's own operators, the global switch counts when the backward pass runs.
    deterministic = options.deterministic
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    return Backward(options, tuple(wanted), deterministic)


def _save(ctx: Any, inputs: Tensors, options: Options, results: Tensors) -> None:
    ctx.save_for_backward(*inputs, results[0], results[3])
    ctx.set_materialize_grads(False)
    ctx.options = options


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
        inputs, options, ctx.passes = arguments[:-2], arguments[-2], arguments[-1]
        results = ctx.passes.forward(inputs, Forward(options, True))
        _save(ctx, inputs, options, results)
        return tuple(results[:3])

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        return ctx.passes.gradients(ctx, *given)


# Function.apply's own Python code only serves torch.func, which needs_dispatcher has ruled out.
_apply: Any = super(torch.autograd.Function, _Attention).apply

DENSE = Passes(entries.forward, entries.backward, Inputs._fields, Options, OPTION_SCHEMA)
