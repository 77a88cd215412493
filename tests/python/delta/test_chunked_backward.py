"""The paths through the GPU's chunked backward pass, and the inputs that strain its roundings."""

import math
import re

import pytest
import torch

import attentile
from support.delta import (
    DECAYS,
    assert_all_accurate,
    assert_same_bits,
    both_passes,
    check,
    draw_inputs,
    offsets_of,
    oracle,
    ours,
    tokens_of,
)
from support.families import HALF_TYPES, each_type

pytestmark = pytest.mark.per_device("cuda")
either_decay = pytest.mark.parametrize("decay", ["head", "feature"])


def gradients(function, inputs, options, **keywords):
    found = both_passes(function, inputs, options, **keywords)
    return {name: each for name, each in found.items() if name.startswith("gradient")}


def check_gradients(inputs, **options):
    found = gradients(ours, inputs, options)
    expected = gradients(oracle, inputs, options, dtype=torch.float64)
    assert_all_accurate(found, expected, inputs["q"].dtype)
    return found


def planned(inputs, what):
    """A number from Hopper's plan. Other cards skip the test."""
    leaves = {name: each.detach().requires_grad_() for name, each in inputs.items()}
    text = attentile.explain(ours, **leaves)
    if "key heads at a time" not in text:
        assert "declined: sm90" in text
        pytest.skip("only Hopper's kernels have this choice")
    return int(re.search(rf"{what}: (\d+)", text)[1])


@each_type(HALF_TYPES)
@either_decay
@pytest.mark.parametrize(("keys", "betas"), [(1, [2]), (4, [0, 2, 2]), (1, [0.3])], ids=str)
def test_few_distinct_keys(draw, dtype, decay, keys, betas):
    """With every operand in one piece, these have errors of several times the bound."""
    inputs = draw_inputs(
        draw, 192, decay, heads=(1, 1), features=(128, 72), dtype=dtype, strength=0.004
    )
    inputs["k"] = inputs["k"][:, :, torch.arange(192) ** 2 % 7 % keys] * 3
    inputs["beta"][:] = torch.tensor(betas).repeat(192 // len(betas))
    check_gradients(inputs, l2_norm=True)


@either_decay
def test_only_some_chunks_are_ill_conditioned(draw, decay):
    """Chunks of one and of two slots then meet at every place in the rings."""
    inputs = draw_inputs(draw, 400, decay, features=(64, 128), states=(1,), strength=0.004)
    for begin, end in ((64, 128), (256, 384)):
        inputs["k"][:, :, begin:end] = inputs["k"][:, :, :1]
    inputs["beta"][:, 0] *= 2
    inputs["beta"][:, 1] *= 0.05
    check_gradients(inputs)


@pytest.mark.parametrize("decay", ["head", "both"])
@pytest.mark.parametrize("slices", [1, 2])
def test_the_slices_of_a_block_of_the_sweeps(draw, decay, slices):
    heads = 1 if slices == 1 else 24 if draw.device == "cuda" else 2
    inputs = draw_inputs(
        draw, 70, decay, heads=(1, heads), features=(96, 136 if slices == 1 else 200), states=(1,)
    )
    assert planned(inputs, "value features of a sweep") == 64 * slices
    check(inputs, l2_norm=True)


@either_decay
def test_long_keys_in_float16(draw, decay):
    """The gradients of their scores lie below the type's range."""
    inputs = draw_inputs(draw, 128, decay, heads=(1, 1), features=(128, 64), dtype=torch.float16)
    inputs |= {"q": inputs["q"] * 50, "k": inputs["k"] * 500}
    check_gradients(inputs, l2_norm=True)


@either_decay
def test_resets_have_no_gradient_and_stay_in_chunks(draw, decay, monkeypatch):
    inputs = draw_inputs(draw, 100, decay, heads=(1, 1), states=(1,))
    logs = inputs[DECAYS[decay][0]]
    logs[:, :, [0, 20, 63]] = -math.inf
    logs[:, :, [40, 64]] = -3e4
    found = check_gradients(inputs)
    assert not found[f"gradient of {DECAYS[decay][0]}"][logs < -1e4].any()
    # Had a flag been raised, the token kernels would have written these.
    monkeypatch.setenv("ATTENTILE_KERNEL", "decode")
    assert not torch.equal(found["gradient of v"], gradients(ours, inputs, {})["gradient of v"])


@either_decay
def test_a_neighbours_nan_does_not_change_a_bit(draw, decay):
    inputs = draw_inputs(draw, 150, decay, states=(2,))
    options = {"cu_seqlens": offsets_of(draw, [70, 80]), "l2_norm": True}

    def of_first_sequence():
        found = gradients(ours, inputs, options)
        return tokens_of({name.split()[-1]: each for name, each in found.items()}, 0, 70)

    expected = of_first_sequence()
    for each in tokens_of(inputs, 70, 150).values():
        each.fill_(math.nan)
    assert_same_bits(of_first_sequence(), expected)


@pytest.mark.card
@pytest.mark.large
def test_heads_take_turns_in_a_bounded_workspace(draw):
    inputs = draw_inputs(draw, 4096, batch=(8,), heads=(17, 34), features=(128, 128))
    assert planned(inputs, "key heads at a time") < 17
    given = [draw.like(inputs["v"])]
    whole = gradients(ours, inputs, {}, used=1, given=given)

    def last_group(tensors):
        return {name: each[:, -each.shape[1] // 17 :] for name, each in tensors.items()}

    alone = gradients(ours, last_group(inputs), {}, used=1, given=[given[0][:, -2:]])
    assert_same_bits(last_group(whole), alone)
