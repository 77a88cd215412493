"""The accuracy rule.

The error `|x - ref| / |ref|` against float64 is at most the type's tolerance, and twice that for a
gradient. On ill-conditioned inputs (large logits, or a true result near zero) the bound is instead
twice the error of the unfused formula in the same type, plus one rounding of the inputs' size.
"""

import math
from typing import NamedTuple

import torch

TOLERANCES = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 7e-4, torch.bfloat16: 5e-3}

# A result is near zero if cancellation has left less than this share of its usual size.
_NEAR_ZERO = 0.5


class Conditioning(NamedTuple):
    large_logits: bool
    input_size: float  # the size of the inputs, as a norm of the result
    usual_size: float  # the norm that the result would have if its terms had independent signs
    unfused: torch.Tensor  # the result of the unfused formula in the same type


def norm(tensor):
    return float(tensor.detach().double().norm())


def rms(tensor):
    return norm(tensor) / math.sqrt(max(tensor.numel(), 1))


def distance(actual, expected):
    """Equal infinities are no distance apart; NaN is infinitely far from anything."""
    actual, expected = actual.detach().double(), expected.detach().double()
    gap = norm(torch.where(actual == expected, 0, actual - expected))
    return math.inf if math.isnan(gap) else gap


def assert_accurate(name, actual, expected, dtype=None, *, gradient=False, conditioning=None):
    """Without `conditioning`, a function that gives one, the inputs count as normal."""
    assert actual.shape == expected.shape, name
    dtype = dtype or actual.dtype
    factor = 2 if gradient else 1
    magnitude = norm(expected.nan_to_num(neginf=0, posinf=0))
    error, bound = distance(actual, expected), factor * TOLERANCES[dtype] * magnitude
    if error > bound and conditioning:
        large_logits, input_size, usual_size, unfused = conditioning()
        if large_logits or magnitude < _NEAR_ZERO * usual_size:
            unfused_error = distance(unfused, expected)
            # A formula that overflows excuses nothing.
            bound = 2 * unfused_error if unfused_error < math.inf else 0
            bound += factor * torch.finfo(dtype).eps / 2 * input_size
    unit = magnitude or 1
    assert error <= bound, f"{name}: error {error / unit:.3g}, bound {bound / unit:.3g}"


def assert_same_values(name, actual, expected, dtype=None, *, gradient=False):
    """NaN and infinities are where they are expected, and the rest follows the accuracy rule."""
    nan = expected.isnan()
    assert torch.equal(actual.isnan(), nan), f"{name}: NaN in other places"
    actual, expected = actual.masked_fill(nan, 0), expected.masked_fill(nan, 0)
    assert_accurate(name, actual, expected, dtype, gradient=gradient)
