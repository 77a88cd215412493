"""What a layer's own code says about its use of the attention interface.

transformers has no flag for this. Bytecode is read because a notebook's classes have no source.
"""

import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType

import torch
from transformers import AttentionInterface, PreTrainedModel


def calls_interface(layer: type) -> bool:
    return bool(_callers(layer))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def only_forwards(layer: type, keyword: str) -> bool:
    """Whether the layer hands on a keyword that neither it nor its eager attention has heard of."""
    return calls_interface(layer) and keyword not in _keywords(layer)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def compresses_keys(model: type) -> bool:
    """Whether the model groups its keys, to choose among the groups."""
    return any(name == "create_compression_mask" for _, name in globals_named(model))


@functools.cache
def globals_named(layer: type) -> set[tuple[str, str]]:
    """The module and the name of each global that the layer's own methods use."""
    return {
        (method.__globals__.get("__name__", ""), name)
        for method in _own_methods(layer)
        for name in _names(method)
        if name in method.__globals__
    }


def _own_methods(layer: type) -> list[FunctionType]:
    inherited = PreTrainedModel.__mro__
    return [each for base in layer.__mro__ if base not in inherited for each in _methods(base)]


@functools.cache
def _callers(layer: type) -> list[FunctionType]:
    """The layer's methods, and the functions that they name, which look an implementation up."""
    methods = _own_methods(layer)
    reached = methods + [helper for method in methods for helper in _helpers(method)]
    return [function for function in reached if _looks_up(function)]


@functools.cache
def _keywords(layer: type) -> set[str]:
    """The strings in the callers and their helpers, and the names of the helpers' parameters."""
    words: set[str] = set()
    for caller in _callers(layer):
        helpers = _helpers(caller)
        words.update(name for each in helpers for name in inspect.signature(each).parameters)
        for code in (code for each in (caller, *helpers) for code in _nested(each.__code__)):
            for constant in code.co_consts:
                group = constant if isinstance(constant, tuple) else (constant,)
                words.update(each for each in group if isinstance(each, str))
    return words


def _methods(owner: type) -> list[FunctionType]:
    wrappers = (staticmethod, classmethod)
    members = vars(owner).values()
    return _functions([each.__func__ if isinstance(each, wrappers) else each for each in members])


def _helpers(function: FunctionType) -> list[FunctionType]:
    return _functions([function.__globals__.get(name) for name in _names(function)])


def _functions(values: list[object]) -> list[FunctionType]:
    unwrapped = [inspect.unwrap(each) for each in values if isinstance(each, FunctionType)]
    return [each for each in unwrapped if isinstance(each, FunctionType)]


def _looks_up(function: FunctionType) -> bool:
    return any(
        name in ("ALL_ATTENTION_FUNCTIONS", "AttentionInterface")
        or isinstance(function.__globals__.get(name), AttentionInterface)
        for name in _names(function)
    )


def _names(function: FunctionType) -> set[str]:
    return {name for code in _nested(function.__code__) for name in code.co_names}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
