"""References that apply a float64 formula to part of a batch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attentile._bench.case import Reference


def on_samples(
    formula: Callable[..., Tensor],
    sample: Callable[[Tensor], Tensor],
    inputs: Sequence[Tensor],
    grad_out: Tensor | None = None,
) -> Reference:
    """For a formula that gives a sample of the result from the same sample of each input."""
    samples = [sample(x.detach()).double().requires_grad_(x.requires_grad) for x in inputs]
    with torch.set_grad_enabled(grad_out is not None):
        out = formula(*samples)
    expected: Sequence[Tensor] = [out.detach()]
    if grad_out is not None:
        leaves = [each for each in samples if each.requires_grad]
        expected = torch.autograd.grad(out, leaves, sample(grad_out).double())
    return lambda results: zip(map(sample, results), expected, strict=True)


def first_and_last(batch: Tensor) -> Tensor:
    """Of the matrices in a batch of any rank."""
    return torch.stack([batch[(index,) * (batch.dim() - 2)] for index in (0, -1)])
