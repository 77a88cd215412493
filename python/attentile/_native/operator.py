"""Makes a kernel of the binding a PyTorch operator."""

import re
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import check_devices, is_dtensor, is_jagged
from attentile._errors import ArgumentTypeError
from attentile._layout import Spec
from attentile._native.library import SCHEMAS, with_its_type

Tensors = Sequence[Any]  # an operator's tensor arguments, each a Tensor or None
Options = Sequence[Any]  # the arguments after those
Layouts = Callable[[Any, Any], Sequence[Spec | None]]
Settle = Callable[[Tensors, Options], Options]

LIBRARY = torch.library.Library("attentile", "DEF")
TRANSFORMS = "FuncTorchDynamicLayerFrontMode"  # the dispatch key of all of torch.func
# The dispatch keys of whatever watches a call: modes and subclasses, transforms, and tracers.
_WATCHERS = (
    *("Python", "PreDispatch", "Functionalize"),
    *(TRANSFORMS, "Batched", "Tracer"),
)
# The results' strides follow the inputs', so a compiler must not choose those anew.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
# A last option that graphs exported by an earlier release lack. It is off for them.
_ADDED_FLAG = "bool batch_invariant)"


def as_tuple(results: Any) -> tuple[Any, ...]:
    """PyTorch returns an operator's only result bare."""
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def _define_eager(name: str, arguments: str, results: str, if_watched: Callable[..., Any]) -> Any:
    """An overload without a derivative, which saves most of the host's time.

    The dispatcher itself calls `if_watched` instead if anything but the profiler must see the call.
    """
    LIBRARY.define(f"{name}{arguments} -> {results.replace('Tensor', 'Tensor?')}")
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    for key in _WATCHERS:
        LIBRARY.impl(name, if_watched, key)
    return attrgetter(name)(torch.ops.attentile).op


def short_overload(name: str) -> Any:
    """It fails if anything is watching, so that the watcher gets to see the full operator."""

    def refuse(*_: Any) -> None:
        raise NotImplementedError(f"attentile::{name} is only for calls that nothing watches")

    arguments, results = SCHEMAS[name].split(" -> ")
    LIBRARY.impl(name, refuse, "Negative")  # PyTorch would write to a copy of a negated view
    return _define_eager(name, arguments.replace("SymInt", "int"), results, refuse)


class Operator:
    """attentile::<name>, with three overloads.

    `eager` and `explain` are the binding's. Compilers, modes and transforms see the default one,
    `traced`. It runs the eager one, keeps the type of its errors, and returns an empty tensor for a
    result that is not wanted, as a compiler cannot take None.

    Args:
        layouts: gives the layout of each result from the tensors and the options, or None for one
            that is not wanted. The library knows them too, but cannot take a compiler's symbolic
            sizes. An operator whose results' sizes depend on the data has none.
        settle: fills in the options that follow PyTorch's settings when the kernel runs.
    """

    def __init__(
        self, name: str, layouts: Layouts | None = None, settle: Settle | None = None
    ) -> None:
        arguments, results = SCHEMAS[name].split(" -> ")
        self.name = name
        self.tensor_names: Sequence[str] = re.findall(r"Tensor\S* (\w+)", arguments)
        self.result_names: Sequence[str] = re.findall(r"Tensor (\w+)", results)
        self.optional = [kind == "Tensor?" for kind in re.findall(r"Tensor\S*", arguments)]
        self.layouts: Any = layouts
        self.settle = settle
        self._argument_count = arguments.count(",") + 1

        with_saves = arguments.removesuffix(")") + ", bool saves)"
        with_default = arguments.replace(_ADDED_FLAG, f"{_ADDED_FLAG[:-1]}=False)")
        LIBRARY.define(f"{name}{with_default} -> {results}", tags=_TAGS)
        LIBRARY.define(f"{name}.explain{re.sub(r'[(].![)]', '', with_saves)} -> str")
        self.eager = _define_eager(f"{name}.eager", with_saves, results, self._as_traced)
        overloads = getattr(torch.ops.attentile, name)
        self.traced, self._explain = overloads.default, overloads.explain
        for backend in ("CPU", "CUDA"):
            LIBRARY.impl(name, self._run_traced, backend)
        if layouts is not None:
            torch.library.register_fake(self.traced, self._fake, lib=LIBRARY)
        self.written = frozenset(re.findall(r"!\) (\w+)", arguments))
        if self.written:  # PyTorch would crash, as it expects them among the results
            for overload in (name, f"{name}.eager"):
                LIBRARY.impl(overload, self._with_negated_views, "Negative")

    def run(self, tensors: Tensors, options: Options, saves: bool = False) -> Any:
        """Runs the kernel, without a derivative."""
        return with_its_type(self.eager, *tensors, *self._settled(tensors, options), saves)

    def explain(self, tensors: Tensors, options: Options, saves: bool = False) -> str:
        """The library's description of the call. It raises what the call would."""
        text: str = with_its_type(self._explain, *tensors, *self._settled(tensors, options), saves)
        return text

    def validate(self, tensors: Tensors, options: Options) -> None:
        """Checks the types, shapes and options of a call on any device, as if on the CPU."""
        outlines = [
            None
            if x is None
            else torch.empty_strided(*Spec.of(x)[:2], dtype=x.dtype, device="meta")
            for x in tensors
        ]
        self.explain(outlines, options)

    def split(self, arguments: Sequence[Any]) -> tuple[Tensors, Options]:
        if len(arguments) < self._argument_count:  # PyTorch leaves out a default
            arguments = (*arguments, False)
        return arguments[: len(self.tensor_names)], arguments[len(self.tensor_names) :]

    def as_returned(self, results: Sequence[Any]) -> Any:
        return tuple(results) if len(results) > 1 else results[0] if self.result_names else None

    def _settled(self, tensors: Tensors, options: Options) -> Options:
        return options if self.settle is None else self.settle(tensors, options)

    def _run_traced(self, *arguments: Any) -> Any:
        results = as_tuple(self.run(*self.split(arguments), saves=True))
        return self.as_returned([arguments[0].new_empty(0) if x is None else x for x in results])

    def _as_traced(self, *arguments: Any) -> Any:
        if any(is_dtensor(x) or is_jagged(x) for x in arguments[: len(self.tensor_names)]):
            raise ArgumentTypeError(f"{self.name}: DTensors and nested tensors are not supported")
        return self.traced(*arguments[: self._argument_count])

    def _with_negated_views(self, *arguments: Any) -> Any:
        resolved = [x.resolve_neg() if isinstance(x, Tensor) else x for x in arguments]
        results = self._as_traced(*resolved)
        for given, copy, name in zip(arguments, resolved, self.tensor_names, strict=False):
            if name in self.written and given.is_neg():
                given.copy_(copy)
        return results

    def _fake(self, *arguments: Any) -> Any:
        tensors, options = self.split(arguments)
        check_devices(self.name, self.tensor_names, tensors)
        first: Tensor = tensors[0]
        specs = self.layouts(tensors, options)
        return self.as_returned(
            [first.new_empty(0) if spec is None else spec.empty(first) for spec in specs]
        )
