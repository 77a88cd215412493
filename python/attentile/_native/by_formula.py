"""Derivatives of an order that no kernel has, which `override_sdpa` leaves to PyTorch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attentile._native.operator import Tensors
from attentile._native.steps import Step, apply

Function = Callable[[Tensors], Sequence[Any]]  # any input or output may be None

# While `override_sdpa` is open, it takes the reason why PyTorch's operators run.
report: Callable[[str], None] | None = None


def _given(tensors: Tensors) -> dict[int, Any]:
    return {place: x for place, x in enumerate(tensors) if x is not None}


def _merged(tensors: Tensors, changed: dict[int, Any]) -> list[Any]:
    return [changed.get(place, x) for place, x in enumerate(tensors)]


def gradients(function: Function, inputs: Tensors, needed: Sequence[bool], given: Tensors) -> Any:
    def some(varied: dict[int, Any]) -> dict[int, Any]:
        outputs = function(_merged(inputs, varied))
        return {place: outputs[place] for place in _given(given)}

    varied = {place: x for place, x in _given(inputs).items() if needed[place]}
    return _merged([None] * len(inputs), torch.func.vjp(some, varied)[1](_given(given))[0])


def tangents(function: Function, inputs: Tensors, moved: Tensors) -> Any:
    """By two backward passes, since forward mode may be in use already, and does not nest."""
    zeros = [None if x is None else torch.zeros_like(x) for x in function(inputs)]
    needed = [x is not None for x in moved]
    return gradients(
        lambda given: gradients(function, inputs, needed, given), zeros, [True] * len(zeros), moved
    )


@dataclasses.dataclass(frozen=True)
class Formula(Step):
    function: Function
    outputs: int

    def run(self, inputs: Tensors) -> Sequence[Any]:
        return self.function(inputs)

    def map(self, size: int, inputs: Tensors, mapped: Sequence[bool]) -> Sequence[Any]:
        def for_all(tensors: Tensors) -> Sequence[Any]:
            run = torch.func.vmap(lambda item: _given(self.function(_merged(tensors, item))))
            items = {place: x for place, x in enumerate(tensors) if mapped[place]}
            return _merged([None] * self.outputs, run(items))

        return apply(Formula(for_all, self.outputs), *inputs)

    def backward(self, saved: Tensors, needed: Sequence[bool], given: Tensors) -> Any:
        return gradients(self.function, saved, needed, given)

    def tangents(self, saved: Tensors, moved: Tensors) -> Sequence[Any]:
        def both(tensors: Tensors) -> Any:
            return tangents(self.function, tensors[: len(saved)], tensors[len(saved) :])

        return apply(Formula(both, self.outputs), *saved, *moved)
