"""The arguments that ring and Ulysses attention share."""

from typing import Any

import torch

from attentile._arguments import (
    HEADS_OF_TOKENS,
    autocast_type,
    check_axes,
    check_call,
    refuse_tangents,
)
from attentile._attention.arguments import Inputs, Options, read_options
from attentile._attention.operations import DENSE


def checked_locally(operation: str, given: dict[str, Any]) -> tuple[Inputs, Options]:
    """A rank's own tokens make a valid call of `attention` if, and only if, all tokens do."""
    inputs = Inputs(**{name: given[name] for name in Inputs._fields if name in given})
    check_call(operation, Inputs._fields, inputs, DENSE.optional)
    check_axes(operation, HEADS_OF_TOKENS, q=inputs.q, k=inputs.k, v=inputs.v)
    refuse_tangents(operation, inputs)
    names = ("scale", "causal", "window", "softcap", "deterministic")
    options = Options(*read_options(operation, **{name: given[name] for name in names})[1])
    if (dtype := autocast_type(inputs.q)) is not None:
        inputs = Inputs(*DENSE.autocast(inputs, dtype))
    DENSE.validate(inputs, options)
    if inputs.key_ranges is not None:
        ranges = torch.atleast_2d(inputs.key_ranges)
        ranges = ranges.expand(*ranges.shape[:-2], inputs.q.shape[-2], 2)
        inputs = inputs._replace(key_ranges=ranges)
    return inputs, options
