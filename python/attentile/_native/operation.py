"""The path of a call in Python: autocast, autograd, `explain`, and devices without kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attentile._arguments import autocast_type, check_call, is_dtensor, is_jagged, needs_gradient
from attentile._errors import UnsupportedError
from attentile._explain import current_report, explain_fallback, explaining
from attentile._layout import Spec, dense_like
from attentile._native.derivative import Derivative as Derivative
from attentile._native.jvp import Jvp
from attentile._native.mapping import Axes, Fold, MappedCall, into_batch_or_heads
from attentile._native.no_derivative import refuse_backward
from attentile._native.operator import (
    LIBRARY,
    TRANSFORMS,
    Layouts,
    Operator,
    Options,
    Settle,
    Tensors,
    as_tuple,
)
from attentile._native.passes import Call, Forward, in_forward_mode, is_transformed
from attentile._native.steps import apply, is_functionalizing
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


class Operation(Operator):
    """An operator as the package's functions call it, with a tuple of tensors and one of options.

    Args:
        formula: computes the results in PyTorch's own operators.
        cast: gives the tensors as autocast to a type wants them.
        axes: says where each tensor and result has its batch and its heads, as `mapping.py`
            describes; or gives that for a call's tensors. Without it, `vmap` loops.
        fold: chooses how `vmap` hides its items among those axes.
        splits: whether, with these options, ranks may each take a part along those axes.
        jagged: runs a call on jagged nested tensors. It is given the operation first.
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
        axes: Axes | Callable[[Tensors], Axes] | None = None,
        fold: Callable[[MappedCall], Fold | None] = into_batch_or_heads,
        splits: Callable[[Options], bool] = lambda _: True,
        jagged: Callable[[Any, Tensors, Options], Any] | None = None,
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
        self._axes, self.fold, self.splits, self._jagged = axes or {}, fold, splits, jagged
        self._traced_in_forward_mode = False
        if derivative is None:
            refuse_backward(self, self.label)
        else:
            LIBRARY.impl(name, self._differentiate, "Autograd", with_keyset=True)
        self._jvp = Jvp(self) if derivative is not None and derivative.tangents else None
        self._pytorchs_transform: Any = torch.library.get_kernel(self.traced, TRANSFORMS)
        LIBRARY.impl(name, self._transform, TRANSFORMS, with_keyset=True)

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
        if self._jagged is not None and any(is_jagged(x) for x in tensors[:3]):
            return self._jagged(self, tensors, options)
        self.check(tensors)
        if any(is_dtensor(x) for x in tensors):
            from attentile._native.sharding import run_sharded

            return run_sharded(self, tensors, options)
        if not _is_compiling() and _is_grad_enabled() and needs_gradient(tensors):
            # Autograd cannot save a tensor from inference mode, such as a cached mask.
            tensors = [x.clone() if self._cannot_save(x) else x for x in tensors]
        if self.cast is not None and (dtype := autocast_type(tensors[0])) is not None:
            tensors = self.cast(tensors, dtype)
        elsewhere = kernel_device(tensors[0]) is None
        if elsewhere and not _is_compiling():
            self.validate(tensors, options)
        if (report := current_report()) is not None:
            return self._explain_call(tensors, options, report, elsewhere)
        if elsewhere:
            return self.formula(tensors, options)
        return self.traced(*tensors, *options)

    def _cannot_save(self, x: Tensor | None) -> bool:
        return self.derivative is not None and type(x) is Tensor and x.is_inference()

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

    def _differentiate(self, keys: Any, *arguments: Any) -> Any:
        """The default overload's kernel for autograd."""
        below_autograd = keys.remove(keys.highestPriorityTypeId())
        tensors, options = self.split(arguments)
        trains = _is_grad_enabled() and needs_gradient(tensors)
        # A compiler's tensors may have tangents without its having told `forward_ad`.
        if type(tensors[0]) is not Tensor:
            self._traced_in_forward_mode |= in_forward_mode()
        elif not (trains or in_forward_mode() or self._has_untold_tangent(tensors)):
            return self.traced.redispatch(below_autograd, *arguments)

        def kernel(inputs: Tensors) -> Sequence[Any]:
            return as_tuple(self.traced.redispatch(below_autograd, *inputs, *options))

        return self.as_returned(apply(Forward(Call(self, options), kernel=kernel), *tensors))

    def _has_untold_tangent(self, tensors: Tensors) -> bool:
        """A captured graph that runs as it is makes dual tensors behind `forward_ad`'s back too."""
        return self._traced_in_forward_mode and any(
            x is not None and forward_ad.unpack_dual(x, level=0).tangent is not None
            for x in tensors
        )

    def _transform(self, keys: Any, *arguments: Any) -> Any:
        """The default overload's kernel under `torch.func`."""
        tensors, options = self.split(arguments)
        try:
            jvp = self._jvp if in_forward_mode() and not _is_compiling() else None
            if jvp is not None and (duals := jvp(keys, tensors, options)):
                return self.as_returned(duals)
            return self.as_returned(self.transformed(tensors, options))
        except RuntimeError as error:
            if not is_functionalizing(error):
                raise
        return self._pytorchs_transform.call_boxed(keys, *tensors, *options)

    def transformed(self, tensors: Tensors, options: Options) -> Sequence[Any]:
        return Call(self, options).results(tensors)

    def compute(self, tensors: Tensors, options: Options) -> Sequence[Any]:
        """For a pass, which nothing differentiates, so that plain tensors can skip autograd."""
        plain = type(tensors[0]) is Tensor and not _is_compiling() and kernel_device(tensors[0])
        return as_tuple((self._run_traced if plain else self.traced)(*tensors, *options))

    def axes_of(self, tensors: Tensors) -> Axes:
        return self._axes(tensors) if callable(self._axes) else self._axes


def gradients_of(ctx: Any, *given: Any) -> tuple[Any, ...]:
    """A Function's `backward`, where `ctx.call` has the operation and its options."""
    operation, options = ctx.call
    return backward_pass(operation, options, ctx.saved_tensors, ctx.needs_input_grad, given)


def backward_pass(
    operation: Any, options: Options, saved: Tensors, needed: Sequence[bool], given: Tensors
) -> tuple[Any, ...]:
    found: Sequence[Any] = ()
    if _is_grad_enabled() or getattr(forward_ad, "_current_level", 0) >= 0 or is_transformed(given):
        call = Call(operation, options)
        found = call.gradients(call.known_of(saved), needed, given[: operation.visible])
    elif given[0] is not None or any(each is not None for each in given):
        found = operation.derivative.gradients(saved, options, needed, given[: operation.visible])
    return *found, *(None,) * (len(needed) - len(found))


class _Differentiable(torch.autograd.Function):
    """Several times as quick as the derivative that an operator can have."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        tensors, (operation, options) = arguments[:-1], arguments[-1]
        ctx.call = arguments[-1]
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
            results = self(tensors, (*options, wanted))
            if type(results) is not tuple:
                results = (results,)
            for index, place in enumerate(self._places):
                if needed[place]:
                    found[place] = results[index]
        return found

    def _layouts(self, tensors: Tensors, options: Options) -> list[Spec | None]:
        wanted = options[-1]
        return [dense_like(tensors[i]) if wanted >> i & 1 else None for i in self._places]
