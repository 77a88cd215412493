"""Runs linear attention with its derivative: as an operator, or directly if nothing is watching."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile import _dispatch
from attentile._linear import entries
from attentile._linear.entries import DIFFERENTIABLE, Backward, Inputs, Options
from attentile._native.entry import Tensors

_TENSORS = len(Inputs._fields)
_OPTIONS = len(Options._fields)
_INPUT_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? log_decay, Tensor? initial_kv, Tensor? initial_k_sum, "
    "Tensor? key_lengths"
)
_OPTION_SCHEMA = (
    "float scale, float eps, bool causal, bool normalize, int feature_map, bool return_state"
)


def run(inputs: Inputs, options: Options) -> Sequence[Any]:
    """Returns out, kv and k_sum. The last two are of no use without `return_state`."""
    results: Sequence[Any]
    if _dispatch.needs_dispatcher(inputs):
        results = _forward_operator(*inputs, *options)
    elif torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
        results = _apply(options, *inputs)
    else:
        results = entries.forward(inputs, options)
    return results[:3]


def explain(inputs: Inputs, options: Options, results: Tensors) -> list[str]:
    """Describes the forward pass, and the backward pass if there is one."""
    texts = [entries.forward.explain(inputs, options)]
    wanted = tuple(each is not None and each.requires_grad for each in inputs[:-1])
    if torch.is_grad_enabled() and any(wanted):
        out, kv, k_sum, denominators = results
        tensors = (*inputs, out, denominators, out, kv, k_sum)
        texts.append(entries.backward.explain(tensors, Backward(options, wanted)))
    return texts


def _save(ctx: Any, inputs: Tensors, options: Options, results: Sequence[Any]) -> None:
    # Only the normaliser's derivative needs `out`, so without it a caller may overwrite that.
    out, denominators = (results[0], results[3]) if options.normalize else (None, None)
    ctx.save_for_backward(*inputs, out, denominators)
    ctx.set_materialize_grads(False)
    ctx.options = options
    ctx.out_shape = results[0].shape


def _gradients(ctx: Any, wanted: Sequence[bool], grad_out: Any, *grad_state: Any) -> list[Any]:
    """The gradient of each of Inputs, or None where it is not needed."""
    q, *others, out, denominators = ctx.saved_tensors
    wanted = tuple(wanted[: len(DIFFERENTIABLE)])
    unused_q = None
    if grad_out is None:  # only the state was used, which nothing in q may reach
        unused_q, wanted = torch.zeros_like(q) if wanted[0] else None, (False, *wanted[1:])
        q, grad_out = _zero_rows(q, q.shape), _zero_rows(q, ctx.out_shape)
        if ctx.options.normalize:
            out, denominators = grad_out, torch.zeros_like(denominators)
    if not ctx.options.return_state:
        grad_state = (None, None)
    tensors = (q, *others, out, denominators, grad_out, *grad_state)
    # Under create_graph the operator leaves a node in the graph that refuses a second derivative.
    if torch.is_grad_enabled() or _dispatch.needs_dispatcher(tensors):
        found = _backward_operator(*tensors, *ctx.options, wanted)
    else:
        found = entries.backward(tensors, Backward(ctx.options, wanted))
    gradients = [each if wanted[i] else None for i, each in enumerate(found)]
    return [gradients[0] if unused_q is None else unused_q, *gradients[1:], None]


def _zero_rows(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_zeros(shape[-1]).expand(*shape)


class _LinearAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, *inputs: Any) -> tuple[Any, ...]:
        results = entries.forward(inputs, options)
        _save(ctx, inputs, options, results)
        return tuple(results[:3])

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        return None, *_gradients(ctx, ctx.needs_input_grad[1:], *given)


_apply: Any = super(torch.autograd.Function, _LinearAttention).apply  # as in softmax attention


def _split_forward(*arguments: Any) -> tuple[Tensors, Options]:
    return arguments[:_TENSORS], Options(*arguments[_TENSORS:])


def _split_backward(*arguments: Any) -> tuple[Tensors, Backward]:
    options = Options(*arguments[-_OPTIONS - 1 : -1])
    return arguments[: -_OPTIONS - 1], Backward(options, tuple(arguments[-1]))


def _save_for_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, options = _split_forward(*inputs)
    _save(ctx, tensors, options, output)
    ctx.mark_non_differentiable(*output[3 if options.return_state else 1 :])


def _operator_gradients(ctx: Any, *given: Any) -> tuple[Any, ...]:
    return *_gradients(ctx, ctx.needs_input_grad, *given[:3]), *[None] * _OPTIONS


_forward_operator = _dispatch.define_operator(
    entries.forward,
    f"({_INPUT_SCHEMA}, {_OPTION_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    _split_forward,
)
_backward_operator = _dispatch.define_operator(
    entries.backward,
    f"({_INPUT_SCHEMA}, Tensor? out, Tensor? denominators, Tensor grad_out, Tensor? grad_kv, "
    f"Tensor? grad_k_sum, {_OPTION_SCHEMA}, bool[] wanted) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _split_backward,
)
_dispatch.define_derivative(_forward_operator, _save_for_operator, _operator_gradients)
_dispatch.refuse_second_derivative("linear_attention", _backward_operator)
