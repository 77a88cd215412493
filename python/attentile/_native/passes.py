"""An operation under `torch.func`, forward mode and `create_graph`.

Each pass is a step that autograd cannot see into. Its own derivatives are further passes, and
under `vmap` it runs once, on all items. `known` holds an operation's tensors and then its results,
with None for those that it does not save.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch.autograd import forward_ad

from attentile._errors import UnsupportedError
from attentile._native import by_formula
from attentile._native.derivative import no_curvature
from attentile._native.mapped_pass import Pass
from attentile._native.mapping import SEED, Axes, Fold, MappedCall
from attentile._native.operator import Options, Tensors, as_tuple
from attentile._native.steps import Refusal, apply, total
from attentile._recurrence import without_autocast


class Differentiable(Protocol):
    """What the passes ask of an Operation."""

    label: str
    tensor_names: Sequence[str]
    result_names: Sequence[str]
    written: frozenset[str]
    visible: int
    derivative: Any
    layouts: Any
    fold: Callable[[MappedCall], Fold | None]

    @property
    def formula(self) -> Any: ...
    def axes_of(self, tensors: Tensors) -> Axes: ...
    def compute(self, tensors: Tensors, options: Options) -> Sequence[Any]: ...


def in_forward_mode() -> bool:
    level: int = getattr(forward_ad, "_current_level", 0)
    return level >= 0


def is_transformed(tensors: Tensors) -> bool:
    """Whether `torch.func` wraps any of them."""
    for x in tensors:  # noqa: SIM110 - any() takes three times as long
        if x is not None and _unwrapped(x) is not x:
            return True
    return False


_unwrapped = torch.func.debug_unwrap


@dataclasses.dataclass(frozen=True)
class Call:
    """An operation with its options, whose methods are its derivatives."""

    operation: Differentiable
    options: Options
    # With this, a derivative that no kernel has comes from the formula, and is reported.
    report: Any = dataclasses.field(default_factory=lambda: by_formula.report)

    @property
    def arguments(self) -> int:
        return len(self.operation.tensor_names)

    @property
    def known_names(self) -> list[str]:
        return [*self.operation.tensor_names, *self.operation.result_names]

    @property
    def visible_names(self) -> Sequence[str]:
        return self.operation.result_names[: self.operation.visible]

    def saved_of(self, known: Tensors) -> Tensors:
        tensors, results = known[: self.arguments], known[self.arguments :]
        saved: Tensors = self.operation.derivative.save(tensors, self.options, results)
        return saved

    def known_of(self, saved: Tensors) -> list[Any]:
        known: list[Any] = [None] * len(self.known_names)
        for place, x in zip(self.saved_of(tuple(range(len(known)))), saved, strict=True):
            if x is not None:
                known[place] = x if place < self.arguments else x.detach()
        return known

    def results(self, tensors: Tensors) -> Sequence[Any]:
        return apply(Forward(self), *tensors)

    def gradients(self, known: Tensors, needed: Sequence[bool], given: Tensors) -> Sequence[Any]:
        needed = tuple(needed[: self.arguments])
        if not (any(needed) and _any(given)):
            return [None] * self.arguments
        return apply(_Gradients(self, needed), *known, *given)

    def tangents(self, known: Tensors, moved: Tensors) -> Sequence[Any]:
        derivative, visible = self.operation.derivative, self.operation.visible
        if not _any(moved):
            return [None] * visible
        if derivative is None or not (derivative.terms or derivative.tangents):
            self.refuse("forward-mode derivatives")
        if derivative.terms is None:
            return apply(_Tangents(self), *known, *moved)
        parts = []
        for call, term_known, term in self._terms(known, moved):
            results = call.results(term_known[: self.arguments])
            parts.append([results[i] if i in term.results else None for i in range(visible)])
        return total(visible, *parts)

    def second(
        self, known: Tensors, needed: Sequence[bool], given: Tensors, moved: Tensors
    ) -> Sequence[Any]:
        """The arguments' gradients of the sum of `given` times the tangents."""
        derivative, needed = self.operation.derivative, tuple(needed[: self.arguments])
        if not (any(needed) and _any(given) and _any(moved)) or derivative.second is no_curvature:
            return [None] * self.arguments
        if derivative.terms is None:
            if derivative.second is None:
                self.refuse("second derivatives")
            if self.has_formula(known):
                return apply(_Second(self, needed), *known, *given, *moved)
            # A Hessian-vector product differentiates this by `moved` alone, which must not raise.
            message = f"{self.operation.label}: third derivatives are not supported"
            return apply(_Second(self, needed), *apply(Refusal(message), *known, *given), *moved)
        parts = [
            call.gradients(
                term_known,
                [each and place not in term.replaced for place, each in enumerate(needed)],
                [x if i in term.results else None for i, x in enumerate(given)],
            )
            for call, term_known, term in self._terms(known, moved)
        ]
        return total(self.arguments, *parts)

    def has_formula(self, known: Tensors) -> bool:
        """The formula would draw another dropout."""
        seed = dict(zip(self.known_names, known, strict=False)).get(SEED)
        return self.report is not None and self.operation.formula is not None and seed is None

    def formula(self, tensors: Tensors) -> Sequence[Any]:
        self.report("attentile has no kernel for a derivative of this order")
        return as_tuple(self.operation.formula(tensors, self.options))[: self.operation.visible]

    def refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(f"{self.operation.label}: {what} are not supported")

    def _terms(self, known: Tensors, moved: Tensors) -> list[Any]:
        return [
            (
                Call(self.operation, term.options),
                [term.replaced.get(place, x) for place, x in enumerate(known)],
                term,
            )
            for term in self.operation.derivative.terms(
                known[: self.arguments], self.options, moved
            )
        ]


def _any(tensors: Tensors) -> bool:
    return any(x is not None for x in tensors)


def _filled(found: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
    return [found[i] if each and i < len(found) else None for i, each in enumerate(needed)]


@dataclasses.dataclass(frozen=True)
class _Pass(Pass):
    call: Call


@dataclasses.dataclass(frozen=True)
class Forward(_Pass):
    is_forward = True
    kernel: Callable[[Tensors], Sequence[Any]] | None = None  # in place of the operation's own

    def input_groups(self) -> list[Sequence[str]]:
        return [self.call.operation.tensor_names]

    def output_names(self) -> Sequence[str]:
        return self.call.operation.result_names

    def run(self, inputs: Tensors) -> Sequence[Any]:
        if self.kernel is not None:
            return self.kernel(inputs)
        return self.call.operation.compute(inputs, self.call.options)

    def constants(self, inputs: Tensors, outputs: Tensors) -> list[bool]:
        operation = self.call.operation
        layouts = operation.layouts
        specs = outputs if layouts is None else layouts(inputs, self.call.options)
        return [i >= operation.visible or spec is None for i, spec in enumerate(specs)]

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        if self.call.operation.derivative is None:
            return ()
        return self.call.saved_of((*inputs, *outputs))

    def backward(self, saved: Tensors, needed: Sequence[bool], given: Tensors) -> Sequence[Any]:
        call = self.call
        if call.operation.derivative is None:
            raise UnsupportedError(no_backward_pass(call.operation.label))
        return call.gradients(call.known_of(saved), needed, given[: call.operation.visible])

    def tangents(self, saved: Tensors, moved: Tensors) -> Sequence[Any]:
        return self.call.tangents(self.call.known_of(saved) if saved else (), moved)


def no_backward_pass(operation: str) -> str:
    return (
        f"{operation}: there is no backward pass, but an input needs a gradient; "
        "detach the inputs or the result"
    )


class _Gradients(_Pass):
    def input_groups(self) -> list[Sequence[str]]:
        return [self.call.known_names, self.call.visible_names]

    def run(self, inputs: Tensors) -> Sequence[Any]:
        call, (known, given) = self.call, self.split(inputs)
        gradients = call.operation.derivative.gradients
        found = gradients(call.saved_of(known), call.options, self.needed, given)
        return _filled(found, self.needed)

    def backward(self, saved: Tensors, needed: Sequence[bool], moved: Tensors) -> Sequence[Any]:
        call, derivative = self.call, self.call.operation.derivative
        (known, given), (of_known, of_given) = self.split(saved), self.split(needed)
        if not (derivative.terms or derivative.second):
            call.refuse("second derivatives")
        of_known, results = of_known[: call.arguments], [None] * len(call.operation.result_names)
        is_last = not (torch.is_grad_enabled() or in_forward_mode())
        if is_last and any(of_known) and any(of_given) and derivative.terms is None:
            both = apply(_SecondAndTangents(call, of_known), *known, *given, *moved)
            return *both[: call.arguments], *results, *both[call.arguments :]
        found = call.second(known, of_known, given, moved)
        return *found, *results, *(call.tangents(known, moved) if any(of_given) else ())

    def tangents(self, saved: Tensors, moved: Tensors) -> Sequence[Any]:
        """The Hessian is symmetric, so its product with a tangent is a gradient."""
        call, (known, given), (of_known, of_given) = self.call, self.split(saved), self.split(moved)
        return total(
            call.arguments,
            call.second(known, self.needed, given, of_known[: call.arguments]),
            call.gradients(known, self.needed, of_given),
        )


class _Tangents(_Pass):
    def input_groups(self) -> list[Sequence[str]]:
        return [self.call.known_names, self.call.operation.tensor_names]

    def output_names(self) -> Sequence[str]:
        return self.call.visible_names

    def run(self, inputs: Tensors) -> Sequence[Any]:
        call, (known, moved) = self.call, self.split(inputs)
        with without_autocast(next(x for x in moved if x is not None)):
            found = call.operation.derivative.tangents(call.saved_of(known), call.options, moved)
        return _filled(found, [True] * call.operation.visible)

    def backward(self, saved: Tensors, needed: Sequence[bool], given: Tensors) -> Sequence[Any]:
        call, (known, moved) = self.call, self.split(saved)
        of_known, of_moved = self.split(needed)
        results = [None] * len(call.operation.result_names)
        found = call.second(known, of_known, given, moved)
        return *found, *results, *call.gradients(known, of_moved, given)

    def tangents(self, saved: Tensors, moved: Tensors) -> Sequence[Any]:
        call, (of_known, of_moved) = self.call, self.split(moved)
        if _any(of_known) and call.operation.derivative.second is not no_curvature:
            if call.has_formula(saved):
                outputs = call.operation.visible
                return by_formula.Formula(self._by_formula, outputs).tangents(saved, moved)
            call.refuse("forward-mode derivatives of forward-mode derivatives")
        return call.tangents(self.split(saved)[0], of_moved)

    def _by_formula(self, inputs: Tensors) -> Any:
        call, (known, moved) = self.call, self.split(inputs)
        found = by_formula.tangents(call.formula, known[: call.arguments], moved)
        return _filled(found, [True] * call.operation.visible)


class _Second(_Pass):
    """It is linear in `moved`. `Call.second` refuses other derivatives, but for the formula's."""

    def input_groups(self) -> list[Sequence[str]]:
        call = self.call
        return [call.known_names, call.visible_names, call.operation.tensor_names]

    def run(self, inputs: Tensors) -> Sequence[Any]:
        return self.both(inputs)[0]

    def both(self, inputs: Tensors) -> tuple[Sequence[Any], Any]:
        call, (known, given, moved) = self.call, self.split(inputs)
        second, saved = call.operation.derivative.second, call.saved_of(known)
        with without_autocast(next(x for x in moved if x is not None)):
            found, tangents = second(saved, call.options, self.needed, given, moved)
        return _filled(found, self.needed), tangents

    def backward(self, saved: Tensors, needed: Sequence[bool], moved: Tensors) -> Sequence[Any]:
        if self.call.has_formula(saved):
            return by_formula.gradients(self._by_formula, saved, needed, moved)  # type: ignore[no-any-return]
        known, given, _ = self.split(saved)
        found = self.call.second(known, self.split(needed)[2], given, moved)
        return *[None] * (len(known) + len(given)), *found

    def tangents(self, saved: Tensors, moved: Tensors) -> Sequence[Any]:
        if self.call.has_formula(saved):
            return by_formula.Formula(self._by_formula, self.call.arguments).tangents(saved, moved)
        known, given, _ = self.split(saved)
        return self.call.second(known, self.needed, given, self.split(moved)[2])

    def _by_formula(self, inputs: Tensors) -> Any:
        call, (known, given, moved) = self.call, self.split(inputs)

        def first(tensors: Tensors) -> Any:
            needed = [x is not None for x in moved]
            return by_formula.gradients(call.formula, tensors, needed, given)

        return by_formula.gradients(first, known[: call.arguments], self.needed, moved)


class _SecondAndTangents(_Second):
    """For a double backward pass that nothing differentiates again."""

    def output_names(self) -> Sequence[str]:
        return [*self.call.operation.tensor_names, *self.call.visible_names]

    def run(self, inputs: Tensors) -> Sequence[Any]:
        (found, tangents), (known, given, moved) = self.both(inputs), self.split(inputs)
        if tangents is None:
            tangents = _Tangents(self.call).run((*known, *moved))
        return *found, *_filled(tangents, [x is not None for x in given])
