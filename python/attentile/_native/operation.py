"""The path of a call in Python: autocast, autograd, `explain`, and devices without kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attentile._arguments import autocast_type, check_call, needs_gradient, refuse_tangents
from attentile._errors import UnsupportedError
from attentile._explain import current_report, explain_fallback, explaining
from attentile._layout import Spec, dense_like
from attentile._native.no_derivative import refuse_backward
from attentile._native.operator import (
    LIBRARY,
    Layouts,
    Operator,
    Options,
    Settle,
    Tensors,
    as_tuple,
)
from attentile._storage import check_storage

# What a kernel raises, or Python when an argument is no tensor.
FAILURES = (RuntimeError, ValueError, TypeError, AttributeError)

# The newest releases of PyTorch are removing the tracer.
is_tracing: Callable[[], bool] = getattr(torch.jit, "is_tracing", lambda: False)
_is_compiling = torch.compiler.is_compiling
_is_autocast_enabled = torch.is_autocast_enabled
_is_grad_enabled = torch.is_grad_enabled


def kernel_device(tensor: Tensor) -> str | None:
    """None if the library has no kernels for it, and PyTorch's own operators must run."""
    if tensor.is_cuda:
        return None if tensor.dtype is torch.float64 else "cuda"
    return "cpu" if tensor.is_cpu else None


def ordinary_device(tensor: Tensor) -> str | None:
    """kernel_device, or None while a compiler, `explain` or forward mode is at work."""
    if (
        _is_compiling()
        or explaining.report is not None
        or getattr(forward_ad, "_current_level", 0) >= 0
    ):
        return None
    return kernel_device(tensor)


class Derivative(NamedTuple):
    # From the tensors, the options and the results: the tensors that the backward pass needs.
    save: Callable[[Any, Any, Any], Tensors]
    # From those, the options, which arguments need a gradient, and the gradient of each result that
    # a caller sees, not all None: the gradients of the arguments, up to the last that has one.
    gradients: Callable[[Any, Any, Sequence[bool], Any], Sequence[Any]]


class Operation(Operator):
    """An operator as the package's functions call it, with a tuple of tensors and one of options.

    Args:
        formula: computes the results in PyTorch's own operators.
        cast: gives the tensors as autocast to a type wants them.
        hidden: how many of the last results only the backward pass reads.
        label: names the operation in messages.
        tensor_labels: likewise for its tensors.
    """

    def __init__(
        self,
        name: str,
        layouts: Layouts,
        *,
        formula: Callable[[Any, Any], Any] | None = None,
        cast: Callable[[Any, torch.dtype], Tensors] | None = None,
        derivative: Derivative | None = None,
        settle: Settle | None = None,
        hidden: int = 0,
        label: str | None = None,
        tensor_labels: Sequence[str] | None = None,
    ) -> None:
        super().__init__(name, layouts, settle)
        self.label = label or name
        self.tensor_labels = tensor_labels or self.tensor_names
        self.formula: Any = formula
        self.cast = cast
        self.derivative: Any = derivative
        self.visible = len(self.result_names) - hidden
        if derivative is None:
            refuse_backward(self, self.label)
        else:
            torch.library.register_autograd(
                self.traced, gradients_of, setup_context=self._save_traced, lib=LIBRARY
            )

    def __call__(self, tensors: Tensors, options: Options) -> Any:
        """Returns the results as the operator does. Those that are not wanted are of no use."""
        # An ordinary call goes straight to the kernel, which checks it before it writes anything.
        # Whatever fails there takes the checked way, which names the cause or knows what to do.
        try:
            if (device := ordinary_device(tensors[0])) is not None:
                if self.cast is not None and _is_autocast_enabled(device):
                    tensors = self.autocast(tensors, torch.get_autocast_dtype(device))
                settled = options if self.settle is None else self.settle(tensors, options)
                if self.derivative is None or not (_is_grad_enabled() and needs_gradient(tensors)):
                    return self.eager(*tensors, *settled, False)
                if not is_tracing():
                    return _apply(*tensors, (self, settled))
        except FAILURES:
            pass
        return self._run_checked(tensors, options)

    def autocast(self, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        assert self.cast is not None
        check_storage(self.label, self.tensor_labels, tensors)
        return self.cast(tensors, dtype)

    def check(self, tensors: Tensors) -> None:
        check_call(self.label, self.tensor_labels, tensors, self.optional)

    def _run_checked(self, tensors: Tensors, options: Options) -> Any:
        self.check(tensors)
        if self.cast is not None and (dtype := autocast_type(tensors[0])) is not None:
            tensors = self.cast(tensors, dtype)
        elsewhere = kernel_device(tensors[0]) is None
        if elsewhere and not _is_compiling():
            self.validate(tensors, options)
        if (report := current_report()) is not None:
            return self._explain_call(tensors, options, report, elsewhere)
        if elsewhere:
            return self.formula(tensors, options)
        refuse_tangents(self.label, tensors)
        return self.traced(*tensors, *options)

    def _explain_call(
        self, tensors: Tensors, options: Options, report: list[str], elsewhere: bool
    ) -> Any:
        """Adds both passes to the report, and returns zeros."""
        needed = [_is_grad_enabled() and x is not None and x.requires_grad for x in tensors]
        trains = self.derivative is not None and any(needed)
        report.append(
            explain_fallback(self.label, tensors[0])
            if elsewhere
            else self.explain(tensors, options, saves=trains)
        )
        specs = self.layouts(tensors, options)
        zeros = [None if spec is None else spec.empty(tensors[0]).zero_() for spec in specs]
        if trains and not elsewhere:
            with torch.no_grad():
                saved = self.derivative.save(tensors, options, self.as_returned(zeros))
                self.derivative.gradients(saved, options, needed, zeros[: self.visible])
        # They need a gradient if the real results would, or the next layer would omit its backward.
        return self.as_returned(
            [
                x.requires_grad_().clone()
                if trains and x is not None and x.is_floating_point()
                else x
                for x in zeros
            ]
        )

    def _save_traced(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        tensors, options = self.split(inputs)
        ctx.call = self.derivative.gradients, self.visible, options
        ctx.save_for_backward(*self.derivative.save(tensors, options, output))
        ctx.set_materialize_grads(False)
        specs = self.layouts(tensors, options)
        ctx.mark_non_differentiable(
            *(x for i, x in enumerate(as_tuple(output)) if i >= self.visible or specs[i] is None)
        )


def gradients_of(ctx: Any, *given: Any) -> tuple[Any, ...]:
    """The backward pass of a call. `ctx.call` says how, for how many results, and with what."""
    gradients, visible, options = ctx.call
    needed, given, found = ctx.needs_input_grad, given[:visible], ()
    if given[0] is not None or any(each is not None for each in given):
        found = gradients(ctx.saved_tensors, options, needed, given)
    return *found, *(None,) * (len(needed) - len(found))


class _Differentiable(torch.autograd.Function):
    """Several times as quick as the derivative that an operator can have."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        tensors, (operation, options) = arguments[:-1], arguments[-1]
        ctx.call = operation.derivative.gradients, operation.visible, options
        results = operation.eager(*tensors, *options, True)
        ctx.save_for_backward(*operation.derivative.save(tensors, options, results))
        ctx.set_materialize_grads(False)
        return results[: operation.visible] if type(results) is tuple else results

    backward = staticmethod(gradients_of)


# Function.apply's own Python code only serves torch.func, under which this one raises.
_apply: Any = super(torch.autograd.Function, _Differentiable).apply


class Backward(Operation):
    """The backward pass of `operation`. Its tensors begin as those of the forward pass do."""

    def __init__(
        self, operation: str, label: str | None = None, settle: Settle | None = None
    ) -> None:
        def refuse(*_: Any) -> Sequence[Any]:
            raise UnsupportedError(f"{label or operation}: second derivatives are not supported")

        name = f"{operation}_backward"
        super().__init__(
            name, self._layouts, derivative=Derivative(lambda *_: (), refuse), settle=settle
        )
        self.tensor_labels = [
            each.replace("grad_", "the gradient of ") for each in self.tensor_names
        ]
        self._places = [
            self.tensor_names.index(each.removeprefix("grad_")) for each in self.result_names
        ]

    def gradients(self, tensors: Tensors, options: Options, needed: Sequence[bool]) -> list[Any]:
        """One for each entry of `needed`: the gradient of that tensor, or None."""
        found: list[Any] = [None] * len(needed)
        wanted = 0
        for place in self._places:
            wanted |= needed[place] << place
        if wanted:
            results = as_tuple(self(tensors, (*options, wanted)))
            for place, gradient in zip(self._places, results, strict=True):
                if needed[place]:
                    found[place] = gradient
        return found

    def _layouts(self, tensors: Tensors, options: Options) -> list[Spec | None]:
        wanted = options[-1]
        return [dense_like(tensors[i]) if wanted >> i & 1 else None for i in self._places]
