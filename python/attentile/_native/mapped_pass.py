"""What all passes of an operation share: under `vmap` each runs once, on all items."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from attentile._errors import ArgumentError
from attentile._native.mapping import MappedCall, Operand
from attentile._native.operator import Tensors
from attentile._native.steps import Shared, Step, apply


@dataclasses.dataclass(frozen=True)
class Pass(Step):
    call: Any  # a Call
    needed: Sequence[bool] = ()
    is_forward: ClassVar[bool] = False

    def input_groups(self) -> list[Sequence[str]]:
        """The name of each input: that of the tensor or result whose shape it has."""
        raise NotImplementedError

    def output_names(self) -> Sequence[str]:
        names: Sequence[str] = self.call.operation.tensor_names
        return names

    def split(self, inputs: Sequence[Any]) -> list[Sequence[Any]]:
        rest = iter(inputs)
        return [tuple(next(rest) for _ in group) for group in self.input_groups()]

    def map(self, size: int, inputs: Tensors, mapped: Sequence[bool]) -> Sequence[Any]:
        operation, options = self.call.operation, self.call.options
        names = [name for group in self.input_groups() for name in group]
        operands = [Operand(*each) for each in zip(names, inputs, mapped, strict=True)]
        items = {x.name: _item(x, 0) for x in reversed(operands) if x.tensor is not None}
        tensors = [items.get(name) for name in operation.tensor_names]
        differentiated = [name for name, each in zip(names, self.needed, strict=False) if each]
        call = MappedCall(
            size,
            operands,
            options,
            operation.axes_of(tensors),
            {name: x.shape for name, x in items.items()},
            frozenset([*differentiated, *(x.name for x in operands if x.mapped)]),
            operation.written,
            self.is_forward,
        )
        _check_written(operation.label, call)
        if (fold := operation.fold(call)) is None:
            return self._one_by_one(size, operands)
        shapes: dict[str, Any] = dict(call.shapes)
        if not self.needed and operation.layouts is not None:
            for name, spec in zip(
                operation.result_names, operation.layouts(tensors, options), strict=True
            ):
                shapes[name] = _UNWANTED if spec is None else spec.shape
        folded = dataclasses.replace(
            self, call=dataclasses.replace(self.call, options=fold.options)
        )
        return [
            None
            if x is None
            else Shared(x)
            if shapes.get(name) is _UNWANTED
            else fold.unfold(name, x, shapes.get(name))
            for name, x in zip(self.output_names(), apply(folded, *fold.inputs()), strict=True)
        ]

    def _one_by_one(self, size: int, operands: Sequence[Operand]) -> Sequence[Any]:
        runs = [apply(self, *[_item(x, i) for x in operands]) for i in range(max(size, 1))]
        return [None if x[0] is None else torch.stack(x)[:size] for x in zip(*runs, strict=True)]


_UNWANTED = object()


def _item(operand: Operand, index: int) -> Any:
    x = operand.tensor
    return x if not operand.mapped else x[index] if x.shape[0] else x.new_zeros(x.shape[1:])


def _check_written(label: str, call: MappedCall) -> None:
    """Only a pool can take the writes of all items, which then need indices of their own."""
    for name in sorted(call.written - call.varying):
        indexed = any("@" in call.axes.get(each, "") for each in call.varying)
        if not (indexed and call.axes[name].startswith("p")):
            raise ArgumentError(
                f"{label}: vmap does not map {name}, so every item would write to the same place"
            )
