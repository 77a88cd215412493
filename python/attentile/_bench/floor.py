"""A yardstick for cases that memory bounds: the time to move their tensors once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attentile._bench.calls import built_once
from attentile._bench.case import BACKWARD, Contender

FLOOR = "floor"


def memory_floor(pass_name: str) -> Contender:
    """One copy with as much traffic as attention on the inputs `q, k, v, ...` cannot avoid.

    The forward pass reads q, k and v and writes the result. The backward pass reads those four and
    the result's gradient, and writes three gradients, which is twice as much.
    """

    def allocate(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Callable[..., Any]:
        result = q.nbytes // q.shape[-1] * v.shape[-1]
        traffic = (q.nbytes + k.nbytes + v.nbytes + result) * (2 if pass_name == BACKWARD else 1)
        source, target = (q.new_zeros(traffic // 8, dtype=torch.int32) for _ in range(2))
        return lambda *_: target.copy_(source)

    return Contender(FLOOR, built_once(allocate), computes=False)
