"""The delta rule with NaN and infinities in what a row cannot see."""

import math

import pytest
import torch

from support import delta
from support.delta import DECAYS, both_passes, draw_inputs, offsets_of, oracle, ours
from support.poison import poisoned_allocations
from support.watchers import use_pytorchs_operators


def check(inputs, given=None, **options):
    """Whatever the definition leaves finite is accurate, and nothing else is finite."""
    with poisoned_allocations():
        found = both_passes(ours, inputs, options, given=given)
    expected = both_passes(oracle, inputs, options, dtype=torch.float64, given=given)
    for name, value in found.items():
        finite = expected[name].isfinite()
        assert torch.equal(value.isfinite(), finite), name
        delta.assert_accurate(name, value[finite], expected[name][finite], inputs["q"].dtype)
    assert not all(each.isfinite().all() for each in found.values())
    return found


def with_resets(draw, decay):
    inputs = draw_inputs(draw, 90, decay, features=(50, 49), states=(1,))
    inputs[DECAYS[decay][0]][:, :, [21, 75]] = -math.inf
    return inputs


@pytest.mark.parametrize("decay", ["head", "feature"])
@pytest.mark.parametrize("name", ["q", "k", "v", "beta", "decay", "initial_state", "out"])
def test_nan_reaches_only_what_sees_it(draw, decay, name):
    inputs = with_resets(draw, decay)
    given = [draw.like(inputs["v"]), draw.like(inputs["initial_state"])]
    tensor = (inputs | {"decay": inputs[DECAYS[decay][0]], "out": given[0]})[name][0, 0]
    tensor[5 if name == "initial_state" else 50].view(-1)[-1] = math.nan
    found = check(inputs, given)
    assert found["out"][:, :, 75:].isfinite().all()
    assert found["state"].isfinite().all()


@pytest.mark.parametrize("name", ["k", "v"])
def test_later_tokens_do_not_reach_a_row(draw, name):
    inputs = draw_inputs(draw, 50)
    inputs[name][:, :, 40:] = math.inf
    found = check(inputs, l2_norm=True)
    assert found["out"][:, :, :40].isfinite().all()
    assert found["gradient of q"][:, :, :40].isfinite().all()


def test_a_reset_of_some_features_clears_only_their_rows(draw):
    inputs = draw_inputs(draw, 9, "feature", heads=(1, 1), states=(1,))
    inputs["initial_state"][:, :, :5] = math.nan
    inputs["feature_log_decay"][:, :, 0, :5] = -math.inf
    delta.check(inputs)


def test_nan_survives_any_finite_decay(draw):
    inputs = draw_inputs(draw, 70, heads=(1, 1), states=(1,))
    inputs["initial_state"][..., 0, 0] = math.nan
    inputs["log_decay"][..., 3] = -3e4
    assert ours(**inputs)[0][..., 0].isnan().all()


@pytest.mark.parametrize("decay", ["none", "feature"])
def test_a_sequence_that_is_all_nan(draw, decay):
    inputs = draw_inputs(draw, 100, decay, states=(3,))
    given = [draw.like(inputs["v"]), draw.like(inputs["initial_state"])]
    spoiled = delta.tokens_of(inputs, 30, 77).values()
    for each in (*spoiled, inputs["initial_state"][1], given[0][:, :, 30:77], given[1][1]):
        each.fill_(math.nan)
    found = check(inputs, given, cu_seqlens=offsets_of(draw, [30, 47, 23]), l2_norm=True)
    assert found["state"][::2].isfinite().all()


def test_queries_do_not_reach_the_gradients_of_a_state(draw):
    def gradients(q):
        return both_passes(lambda **each: ours(**each, l2_norm=True)[1:], inputs | {"q": q})

    inputs = draw_inputs(draw, 20)
    found = gradients(inputs["q"] * math.nan)
    assert found["gradient of k"].any()
    for name, expected in gradients(inputs["q"]).items():
        delta.assert_accurate(name, found[name], expected, draw.dtype)


@pytest.mark.per_device("cpu")
def test_the_fallback(draw, monkeypatch):
    use_pytorchs_operators(monkeypatch)
    inputs = with_resets(draw, "head")
    inputs["v"][0, 0, 50, 3] = math.nan
    check(inputs)
