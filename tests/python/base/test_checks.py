"""The suite's own checks fail when they should."""

import math

import pytest
import torch

import attentile
from support.check import check
from support.poison import poisoned_allocations

pytestmark = pytest.mark.per_device("cpu")


def _with_gradient_scaled(tensor, factor):
    return tensor.detach() + (tensor - tensor.detach()) * factor


FAULTS = {
    "out: error": lambda q, k, v: attentile.attention(q, k, v) * (1 + 3e-6),
    "out: error inf": lambda q, k, v: attentile.attention(q, k, v) * math.nan,
    "dk: error": lambda q, k, v: attentile.attention(q, _with_gradient_scaled(k, 1 + 6e-6), v),
}


@pytest.mark.parametrize("large_logits", [False, True])
@pytest.mark.parametrize("message", FAULTS)
def test_a_small_fault_is_caught(family, draw, message, large_logits):
    with pytest.raises(AssertionError, match=message):
        check(family, *draw.qkv(), function=FAULTS[message], large_logits=large_logits)


def test_a_write_past_a_result_is_caught(family):
    def overrun():
        with poisoned_allocations():
            result = attentile.attention(*torch.ones(3, 1, 4)).view(4)
            result.as_strided((5,), (1,)).zero_()

    with pytest.raises(AssertionError, match="wrote outside"):
        overrun()


def test_results_start_as_nan(family):
    with poisoned_allocations():
        scores = attentile.attention_scores(*torch.ones(2, 2, 4), causal=True, fill=None)
    assert scores[0, 1].isnan()


def test_poisoning_that_reaches_no_buffer_fails(family):
    with pytest.raises(AssertionError, match="no poisoned buffer"), poisoned_allocations():
        torch.ones(3)
