"""Each form of the forward pass on Hopper. Which one runs depends on the size of the card."""

import math

import pytest
import torch

import attentile
from support import delta
from support.delta import draw_inputs, offsets_of
from support.emulator import EMULATED
from support.families import FORCED, HALF_TYPES, each_type
from support.poison import poisoned_allocations

HOPPER = next(family for family in FORCED if family.name == "sm90")
pytestmark = [
    pytest.mark.per_device("cuda"),
    pytest.mark.skipif(not HOPPER.available, reason="no Hopper kernels"),
]

FUSED, PREPARED = "made in the sweep", "prepared first"

# The decay, value heads for each multiprocessor, features, and what explain must then say.
FORMS = {
    "fused": ("head", 1.34, (128, 128), FUSED, "128 x 128"),
    "fused-one-slice": ("none", 1.34, (96, 56), FUSED, "128 x 64"),
    "fused-narrow": ("head", 1, (64, 192), FUSED, "64 x 128"),
    "fused-three-weighers": ("head", 1.34, (40, 64), FUSED, "64 x 64"),
    "prepared": ("head", 0.17, (128, 72), PREPARED, "128 x 64"),
    "prepared-narrow": ("head", 0.17, (64, 64), PREPARED, "64 x 64"),
    "features": ("feature", 1.34, (128, 128), PREPARED, "128 x 128"),
    "features-narrow": ("both", 0.34, (40, 24), PREPARED, "64 x 64"),
}
each_form = pytest.mark.parametrize("form", FORMS)


def draw_form(draw, form, lengths, **options):
    """Packed inputs, with two value heads for each key head. Most forms cut some heads' chunks."""
    decay, load, features, weights, tile = FORMS[form]
    multiprocessors = 6 if EMULATED else torch.cuda.get_device_properties().multi_processor_count
    key_heads = math.ceil(load * multiprocessors / len(lengths) / 2 - 0.1)
    sizes = {"heads": (key_heads, 2 * key_heads), "features": features, "states": (len(lengths),)}
    inputs = draw_inputs(draw, sum(lengths), decay, **sizes, **options)
    options = {"cu_seqlens": offsets_of(draw, lengths), "l2_norm": True}
    text = attentile.explain(delta.ours, **inputs, **options)
    assert f"weights: {weights}" in text, text
    assert f"with {tile} of a state" in text, text
    return inputs, options


def check(inputs, options):
    with poisoned_allocations():
        out, state = delta.ours(**inputs, **options)
    expected = delta.oracle(**{name: each.double() for name, each in inputs.items()}, **options)
    delta.assert_accurate("out", out, expected[0], out.dtype)
    delta.assert_accurate("state", state, expected[1], out.dtype)
    return out, state


@each_type(HALF_TYPES)
@each_form
def test_strong_decays_among_weak_ones(draw, form, dtype):
    inputs, options = draw_form(draw, form, [550], dtype=dtype, strength=0.01)
    for name in delta.DECAYS[FORMS[form][0]]:
        inputs[name][:, :, 70:100] = -3e4
        inputs[name][:, :, 230] = -math.inf
    check(inputs, options)


@each_type(HALF_TYPES)
@pytest.mark.parametrize("form", ["fused", "features"])
def test_nearly_repeated_keys(draw, form, dtype):
    """Rounding the inverse or the updates once would give several times the bound."""
    inputs, options = draw_form(draw, form, [190], dtype=dtype, strength=0.002)
    inputs["k"] = inputs["k"][:, :, :1] + 0.1 * inputs["k"]
    inputs["initial_state"].zero_()
    check(inputs, options)


@pytest.mark.parametrize("form", ["fused", "fused-three-weighers", "features-narrow"])
def test_uneven_sequences_in_a_pool(draw, form):
    """The long one passes through several blocks. A state must not change before it is read."""
    inputs, options = draw_form(draw, form, [1100, 9, 70])
    out, state = check(inputs, options)
    indices = draw.int32([2, 0, 1])
    pool = torch.empty_like(state).index_put((indices,), inputs.pop("initial_state"))
    found = attentile.delta_rule_with_states(
        **inputs, states=pool, state_indices=indices, **options
    )
    assert torch.equal(found, out)
    assert torch.equal(pool[indices], state)


@each_form
def test_tokens_past_the_end_change_no_bit(draw, form):
    """The exact route would round differently, so this also shows that they raise no flag."""
    inputs, options = draw_form(draw, form, [550])
    options["cu_seqlens"] = draw.int32([0, 70])
    expected = delta.ours(**inputs, **options)
    for each in delta.tokens_of(inputs, 70, 550).values():
        each.fill_(math.nan)
    assert all(map(torch.equal, delta.ours(**inputs, **options), expected))


def test_a_block_with_more_steps_than_it_keeps(draw):
    inputs, options = draw_form(draw, "fused-three-weighers", [1500])
    check(inputs, options)
