"""Runs the calls on V:N:M matrices with their derivatives, which are calls of the same kinds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attentile import _dispatch
from attentile._attention.fallback import applies as falls_back
from attentile._errors import UnsupportedError
from attentile._explain import current_report
from attentile._native.entry import Entry
from attentile._storage import check_storage
from attentile.sparse import _vnm_entries as entries
from attentile.sparse import _vnm_fallback as fallback
from attentile.sparse._vnm_entries import Form, Matrix, Options, matrices_of

_FORM = len(Form._fields)
# Takes the call's tensors and options, which of those need a gradient, and the result's gradient.
Derivative = Callable[[Sequence[Any], Options, Sequence[bool], Tensor], list[Any]]


def prune(x: Tensor, form: Form) -> Matrix:
    values, positions, columns = _run("vnm_prune", [x], Options((Form(), form), False))
    return Matrix(values, positions, columns, form)


def convert(source: Matrix, target: Matrix, is_gradient: bool = False) -> Tensor:
    options = Options((source.form, target.form), is_gradient)
    return _run("vnm_convert", [*source[:3], *target[1:3]], options)[0]


def multiply(a: Matrix, b: Matrix, out: Matrix, is_gradient: bool = False) -> Tensor:
    options = Options((a.form, b.form, out.form), is_gradient)
    return _run("vnm_product", [*a[:3], *b[:3], *out[1:3]], options)[0]


def _prune_derivative(saved: Sequence[Any], options: Options, _: Any, grad: Tensor) -> list[Any]:
    return [convert(Matrix(grad, saved[0], saved[1], options.forms[1]), Matrix(None), True)]


def _convert_derivative(saved: Sequence[Any], options: Options, _: Any, grad: Tensor) -> list[Any]:
    source, target = matrices_of([None, *saved], options)
    return [convert(target._replace(values=grad), source, True), *[None] * 4]


def _product_derivative(
    saved: Sequence[Any], options: Options, wanted: Sequence[bool], grad: Tensor
) -> list[Any]:
    a, b, out = matrices_of(saved, options)
    out = out._replace(values=grad)
    found: list[Any] = [None] * len(saved)
    if wanted[0]:
        found[0] = _summed_product(out, b.flipped, a, grad.shape[:-2])
    if wanted[3]:
        found[3] = _summed_product(a.flipped, out, b, grad.shape[:-2])
    return found


def _summed_product(left: Matrix, right: Matrix, like: Matrix, batch: Sequence[int]) -> Tensor:
    """`left @ right` in the form of `like`, summed over the axes of `batch` that it broadcasts on.

    The terms of that sum are never stored in float16, where one may overflow and the sum not.
    """
    own = like.values
    sizes = [*[1] * (len(batch) + 2 - own.dim()), *own.shape[:-2]]
    axes = [axis for axis, size in enumerate(batch) if sizes[axis] != size]
    if axes:  # PyTorch may then copy the factors first
        check_storage("bmm backward", ("a factor",) * 2, (left.values, right.values))
    if axes and left.positions is None and right.positions is None:
        # One long product, which also needs no matrix for each item.
        left = Matrix(_stacked(left.flipped, len(batch), axes).mT)
        right = Matrix(_stacked(right, len(batch), axes))
    elif axes and own.dtype == torch.float16:
        left, right = (Matrix(each.values.float(), *each[1:]) for each in (left, right))
    total: Tensor = multiply(left, right, like, True).sum_to_size(own.shape).to(own.dtype)
    return total


def _stacked(dense: Matrix, batch_axes: int, axes: Sequence[int]) -> Tensor:
    """The items along `axes` one below the other, which leaves those axes with size 1."""
    x: Tensor = dense.values.mT if dense.form.transposed else dense.values
    x = x[(None,) * (batch_axes + 2 - x.dim())]
    sizes = [1 if axis in axes else x.shape[axis] for axis in range(batch_axes)]
    first = batch_axes - len(axes)
    x = x.movedim(tuple(axes), tuple(range(first, batch_axes))).flatten(first, -2)
    return x.view(*sizes, *x.shape[-2:])


_ENTRIES = {each.name: each for each in (entries.prune, entries.convert, entries.product)}
_DERIVATIVES: dict[str, Derivative] = {
    "vnm_prune": _prune_derivative,
    "vnm_convert": _convert_derivative,
    "vnm_product": _product_derivative,
}


def _run(name: str, tensors: Sequence[Any], options: Options) -> Sequence[Tensor]:
    elsewhere = falls_back(tensors[0])
    if elsewhere and not torch.compiler.is_compiling():
        _ENTRIES[name].validate(tensors, options)
    report = current_report()
    if report is not None:
        return _explain(report, _ENTRIES[name], tensors, options)
    if elsewhere:
        return fallback.run(name, tensors, options)
    _dispatch.refuse_tangents(name, tensors)
    results: Sequence[Tensor]
    if _dispatch.needs_dispatcher(tensors):
        forms = [number for form in options.forms for number in form]
        results = _OPERATORS[name](*tensors, forms, options.is_gradient)
    elif torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
        results = _Direct.apply(name, options, *tensors)  # type: ignore[no-untyped-call]
    else:
        results = _ENTRIES[name](tensors, options)
    return results


def _explain(
    report: list[str], entry: Entry[Options], tensors: Sequence[Any], options: Options
) -> list[Tensor]:
    first = tensors[0]
    report.append(fallback.explain(first) if falls_back(first) else entry.explain(tensors, options))
    zeros = [spec.empty(first).zero_() for spec in entry.result_specs(tensors, options) if spec]
    wanted = [each is not None and each.requires_grad for each in tensors]
    if torch.is_grad_enabled() and any(wanted):
        with torch.no_grad():
            saved = _needed(entry.name, tensors, zeros)
            _DERIVATIVES[entry.name](saved, options, wanted, zeros[0])
        zeros[0] = zeros[0].requires_grad_().clone()
    return zeros


def _needed(name: str, tensors: Sequence[Any], results: Sequence[Tensor]) -> Sequence[Any]:
    """What a derivative reads. A conversion's needs only the pattern."""
    if name == "vnm_product":
        return tensors
    return results[1:] if name == "vnm_prune" else tensors[1:]


def _save(ctx: Any, name: str, tensors: Sequence[Any], options: Options, results: Any) -> None:
    ctx.save_for_backward(*_needed(name, tensors, results))
    ctx.operation, ctx.options = name, options


def _gradients(ctx: Any, wanted: Sequence[bool], grad: Tensor) -> list[Any]:
    if ctx.options.is_gradient:
        raise UnsupportedError(f"{ctx.operation}: second derivatives are not supported")
    return _DERIVATIVES[ctx.operation](ctx.saved_tensors, ctx.options, wanted, grad)


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, options: Options, *tensors: Any) -> tuple[Any, ...]:
        results = _ENTRIES[name](tensors, options)
        _save(ctx, name, tensors, options, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        return None, None, *_gradients(ctx, ctx.needs_input_grad[2:], given[0])


def _split(*arguments: Any) -> tuple[Sequence[Any], Options]:
    *tensors, numbers, is_gradient = arguments
    forms = tuple(Form(*numbers[at : at + _FORM]) for at in range(0, len(numbers), _FORM))
    return tensors, Options(forms, is_gradient)


def _define(name: str, tensors: str) -> Any:
    schema = f"({tensors}, SymInt[] forms, bool is_gradient) -> Tensor[]"
    operator = _dispatch.define_operator(_ENTRIES[name], schema, _split)

    def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _save(ctx, name, *_split(*inputs), output)

    def backward(ctx: Any, given: Sequence[Tensor]) -> tuple[Any, ...]:
        return *_gradients(ctx, ctx.needs_input_grad, given[0]), None, None

    _dispatch.define_derivative(operator, save, backward)
    return operator


def _pattern(name: str) -> str:
    return f"Tensor? {name}_positions, Tensor? {name}_columns"


_OPERATORS = {
    name: _define(name, tensors)
    for name, tensors in (
        ("vnm_prune", "Tensor source"),
        ("vnm_convert", f"Tensor source, {_pattern('source')}, {_pattern('target')}"),
        ("vnm_product", f"Tensor a, {_pattern('a')}, Tensor b, {_pattern('b')}, {_pattern('out')}"),
    )
}
