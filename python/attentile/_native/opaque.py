"""Hides an `autograd.Function` from `torch.compile`'s front end.

That takes no Function that has a `jvp`, and it records `backward` as a constant, which makes second
derivatives silently zero. It does not look into an operator.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from attentile._native.batched_gradients import apply_function
from attentile._native.operator import LIBRARY, TRANSFORMS


def opaque(function: Any, schema: str) -> Callable[..., Any]:
    """In place of `function.apply`."""
    name, run = schema.split("(")[0], functools.partial(apply_function, function)
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for key in ("CompositeImplicitAutograd", TRANSFORMS):
        LIBRARY.impl(name, run, key)
    operator = getattr(torch.ops.attentile, name).default

    def apply(*inputs: Any) -> Any:
        return operator(*inputs) if torch.compiler.is_dynamo_compiling() else run(*inputs)

    return apply
