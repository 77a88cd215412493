"""The GPU's token kernels on their own, and what the chunked kernels leave to them."""

import math

import pytest
import torch

import attentile
from attentile import delta_rule_with_states
from support import delta
from support.delta import DECAYS, TYPES, both_passes, check, draw_inputs, offsets_of, ours
from support.families import each_type
from support.poison import poisoned_allocations
from support.tensors import LAYOUTS

either_decay = pytest.mark.parametrize("decay", ["head", "feature"])
unforced = pytest.mark.per_device("cuda")


@pytest.fixture
def token_kernels(family, monkeypatch):
    monkeypatch.setenv("ATTENTILE_KERNEL", "decode")


@unforced
@pytest.mark.usefixtures("token_kernels")
@each_type(TYPES)
@pytest.mark.parametrize(
    ("tokens", "features"), [(93, (20, 12)), (17, (100, 40)), (10, (256, 33))], ids=str
)
def test_token_by_token(draw, dtype, tokens, features):
    inputs = draw_inputs(draw, tokens, "both", features=features, states=(1,), dtype=dtype)
    assert "kernel: decode\n" in attentile.explain(ours, **inputs)
    check(inputs, l2_norm=True)


@unforced
@pytest.mark.usefixtures("token_kernels")
@pytest.mark.parametrize("layout", ["misaligned", "column-major"])
def test_token_by_token_packed_and_strided(draw, layout):
    inputs = draw_inputs(draw, 40, "both", features=(16, 8), states=(3,))
    inputs = {name: LAYOUTS[layout](each) for name, each in inputs.items()}
    assert "copy:" not in attentile.explain(ours, **inputs | {"initial_state": None})
    check(inputs, cu_seqlens=offsets_of(draw, [25, 0, 9], start=2))


@pytest.mark.gpu
@either_decay
def test_ordinary_calls_do_not_take_the_exact_route(draw, monkeypatch, decay):
    """It would hide the chunked kernels' mistakes. Its bits are those of the token kernels."""
    inputs = draw_inputs(draw, 100, decay, heads=(1, 1), states=(1,), dtype=torch.bfloat16)
    inputs[DECAYS[decay][0]][:, :, [20, 70]] = -math.inf
    for each in delta.tokens_of(inputs, 90, 100).values():
        each.fill_(math.nan)
    options = {"cu_seqlens": offsets_of(draw, [90]), "l2_norm": True}
    chunked = both_passes(ours, inputs, options)
    monkeypatch.setenv("ATTENTILE_KERNEL", "decode")
    for name, value in both_passes(ours, inputs, options).items():
        assert not torch.equal(chunked[name], value), name
        delta.assert_accurate(name, chunked[name], value.double(), torch.bfloat16)


@pytest.mark.gpu
def test_the_exact_route_leaves_other_heads_alone(draw):
    inputs = draw_inputs(draw, 70, batch=(2,), heads=(2, 2), features=(16, 16))
    clean = both_passes(ours, inputs)
    inputs["v"][1, 0, 50, 3] = math.nan
    for name, value in both_passes(ours, inputs).items():
        assert torch.equal(value[0], clean[name][0]), name
        assert torch.equal(value[1, 1], clean[name][1, 1]), name


@pytest.mark.gpu
@either_decay
def test_tokens_that_no_gradient_reaches_may_hold_anything(draw, decay):
    inputs = draw_inputs(draw, 50, decay, features=(16, 16))
    given = [draw.like(inputs["v"])]
    given[0][:, :, 37:] = 0
    options = {"l2_norm": True}
    expected = both_passes(delta.oracle, inputs, options, dtype=torch.float64, given=given)
    for each in delta.tokens_of(inputs, 37, 50).values():
        each.fill_(math.nan)
    for name, value in both_passes(ours, inputs, options, given=given).items():
        if name.startswith("gradient"):
            delta.assert_accurate(name, value, expected[name], draw.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("spared", ["nothing", "a row", "a column", "a reset"])
def test_a_diverged_model(draw, spared):
    """A shortcut gives NaN everywhere, but only if the recurrence would."""
    inputs = draw_inputs(draw, 20, "both", features=(8, 8), states=(1,))
    given = [torch.full_like(inputs["v"], math.nan)]
    if spared == "a row":
        given[0][:, :, 7] = 1
    elif spared == "a column":
        given[0][..., 3] = 1
    elif spared == "a reset":
        inputs["feature_log_decay"][:, 1, 0, 5] = -math.inf
    expected = both_passes(delta.oracle, inputs, dtype=torch.float64, given=given)
    for name, value in both_passes(ours, inputs, given=given).items():
        assert torch.equal(value.isnan(), expected[name].isnan()), name


@pytest.mark.gpu
def test_a_gradient_that_fits_float16_although_its_parts_do_not(draw):
    inputs = draw_inputs(draw, 40, heads=(1, 2), dtype=torch.float16)
    for name in ("v", "beta", "log_decay"):
        inputs[name][:, 1] = inputs[name][:, 0]
    inputs["v"] *= 200
    given = [torch.full_like(inputs["v"], 1000)]
    given[0][:, 1] = -992
    options = {"scale": 1.0}
    found = both_passes(ours, inputs, options, wanted=["q"], given=given)
    expected = both_passes(
        delta.oracle, inputs, options, dtype=torch.float64, wanted=["q"], given=given
    )
    assert expected["gradient of q"].abs().max() * 1000 / 8 > 65504
    delta.assert_all_accurate(found, expected, torch.float16)


@pytest.mark.gpu
def test_chunks_of_batch_axes_that_do_not_merge(draw):
    inputs = draw_inputs(draw, 40, batch=(2, 3), heads=(1, 1), features=(12, 10), states=(2, 3))
    inputs["k"] = inputs["k"][:, :1]
    text = attentile.explain(ours, **inputs)
    assert "every kernel runs 2 times" in text
    assert "kernel: decode" not in text
    check(inputs)


def step_by_sequence(inputs, states, lengths, indices):
    """The oracle on a step in which all but the last sequence have one token."""
    ones = len(lengths) - 1
    wide = {name: each.double() for name, each in inputs.items()}
    short = {name: each.transpose(0, 2) for name, each in delta.tokens_of(wide, 0, ones).items()}
    long = delta.tokens_of(wide, ones, sum(lengths))
    starts = states.double()[indices]
    out, final = delta.oracle(**short, initial_state=starts[:-1], l2_norm=True)
    last_out, last = delta.oracle(**long, initial_state=starts[-1:], l2_norm=True)
    expected = states.double().index_put((indices,), torch.cat([final, last]))
    return torch.cat([out.transpose(0, 2), last_out], 2), expected


@unforced
@pytest.mark.parametrize(
    ("ones", "last", "features", "kernel"),
    [
        (40, 1, (36, 40), "decode"),
        (40, 200, (36, 40), "sm"),
        pytest.param(300, 1, (128, 128), "decode", marks=pytest.mark.card),
        pytest.param(3000, 70, (8, 8), "decode", marks=pytest.mark.card),
        pytest.param(1500, 8000, (8, 8), "sm", marks=[pytest.mark.card, pytest.mark.long]),
    ],
    ids=str,
)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_step_of_many_sequences(draw, ones, last, features, kernel, transposed):
    lengths = [1] * ones + [last]
    inputs = draw_inputs(draw, sum(lengths), features=features, states=(len(lengths),))
    states = inputs.pop("initial_state")
    states = states.mT.contiguous().mT if transposed else states
    indices = torch.randperm(len(lengths)).to(states.device)
    expected_out, expected_states = step_by_sequence(inputs, states, lengths, indices)
    arguments = inputs | {"states": states, "state_indices": indices, "l2_norm": True}
    arguments["cu_seqlens"] = offsets_of(draw, lengths)
    assert f"kernel: {kernel}" in attentile.explain(delta_rule_with_states, **arguments)
    with poisoned_allocations():
        out = delta_rule_with_states(**arguments)
    delta.assert_accurate("out", out, expected_out, draw.dtype)
    delta.assert_accurate("states", states, expected_states, draw.dtype)


@unforced
@pytest.mark.card
def test_heads_that_take_turns_with_the_workspace(draw):
    inputs = draw_inputs(
        draw, 10, batch=(1400,), heads=(5, 10), dtype=torch.float32, features=(96, 2)
    )
    assert "rounds: of 6 value heads" in attentile.explain(ours, **inputs)
    check(inputs, l2_norm=True)
