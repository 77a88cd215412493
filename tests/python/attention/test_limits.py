"""Sizes past what 16 and 32 bits can count, and memory that stays linear in the length."""

import functools
from pathlib import Path

import pytest
import torch

import attentile
from support.accuracy import assert_accurate
from support.check import assert_follows_formula, check, with_gradients
from support.oracle import formula
from support.poison import poisoned_allocations

pytestmark = pytest.mark.per_device


def _require_memory(device, gigabytes):
    if device == "cuda":
        free = torch.cuda.mem_get_info()[0]
    else:
        lines = Path("/proc/meminfo").read_text().splitlines()
        free = next(int(line.split()[1]) * 1024 for line in lines if "MemAvailable" in line)
    if free < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB of free memory on {device}")


@pytest.mark.large
@pytest.mark.parametrize(("batch", "heads"), [(65536, 8), (1, 65536)])
def test_grid_limits(draw, batch, heads):
    # Every item holds one of 64 small problems, so that all can be checked against a cheap oracle.
    small = [draw.normal(64, 1, 4, 64, dtype=torch.bfloat16) for _ in range(4)]
    *inputs, grad_out = (
        each.repeat(batch * heads // 64, 1, 1, 1).view(batch, heads, 4, 64) for each in small
    )
    results = with_gradients(attentile.attention, inputs, grad_out)
    copies = [each.view(-1, 64, 1, 4, 64) for each in results]
    for extreme in (torch.amin, torch.amax):
        assert_follows_formula([extreme(each, dim=0) for each in copies], small[:3], small[3])


@pytest.mark.large
@pytest.mark.parametrize("axis", range(3))
def test_strides_that_reach_past_four_billion_elements(family, draw, axis):
    _require_memory(family.device, 10)
    shape, strides = [2, 2, 70, 64], [4 * 2 * 70 * 64, 4 * 70 * 64, 4 * 64, 1]
    strides[axis] = (2**32 // (shape[axis] - 1) // 1024 + 1024) * 1024
    storage = torch.empty(2**32 + 2**27, dtype=torch.bfloat16, device=family.device)
    q, k, v = (
        storage.as_strided(shape, strides, 64 * index).copy_(draw.normal(*shape))
        for index in range(3)
    )
    check(family, q, k, v, causal=True)


@pytest.mark.large
def test_inputs_of_more_than_two_billion_elements(family, draw):
    # The CPU is spared the backward pass, which would take 25 GB.
    backward = family.device == "cuda"
    _require_memory(family.device, 40 if backward else 11)
    x = torch.zeros(16, 64, 17477, 128, dtype=torch.bfloat16, device=family.device)
    tail = draw.normal(1, 200, 128, dtype=torch.bfloat16) / 2
    x[-1, -1:, -200:] = tail
    # Only the last 200 queries see any key, and only the last 200 keys.
    ranges = torch.zeros(17477, 2, dtype=torch.int32, device=family.device)
    ranges[-200:] = draw.int32([17277, 17477])
    attend = functools.partial(attentile.attention, causal=True, key_ranges=ranges)
    if backward:
        results = [each[-1, -1:, -200:] for each in with_gradients(attend, (x, x, x), x)]
        assert_follows_formula(results, [tail] * 3, tail, causal=True)
    else:
        expected = formula(*[tail.double()] * 3, causal=True)["out"]
        assert_accurate("out", attend(x, x, x)[-1, -1:, -200:], expected)


@pytest.mark.large
def test_mask_of_more_than_four_billion_elements(family, draw):
    _require_memory(family.device, 7)
    length = 73728
    q, k, v = draw.qkv(length, length, batch=(), heads=(1, 1), features=8)
    mask = torch.zeros(length, length, dtype=torch.bool, device=family.device)
    mask[-64:] = draw.flags(64, length, chance=0.01)
    grad_out = draw.like(q)
    # The ranges only save time: they hide what the mask hides too.
    ranges = torch.zeros(length, 2, dtype=torch.int32, device=family.device)
    ranges[-500:, 1] = length
    attend = functools.partial(attentile.attention, mask=mask, key_ranges=ranges)
    out, dq, dk, dv = with_gradients(attend, (q, k, v), grad_out)
    assert not out[:, :-64].any()
    results = [out[:, -64:], dq[:, -64:], dk, dv]
    assert_follows_formula(results, (q[:, -64:], k, v), grad_out[:, -64:], mask=mask[-64:])


@pytest.mark.card
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("features", [64, 512])
def test_memory_is_linear_in_the_length(draw, features, deterministic):
    attend = functools.partial(attentile.attention, window=(200, 0), deterministic=deterministic)

    def allocated(length):
        q, k, v = draw.qkv(length, length, batch=(1,), heads=(4, 1), features=features)
        with poisoned_allocations() as sizes:
            with_gradients(attend, (q, k, v), q)
        return sum(sizes), q.nbytes

    (short, _), (long, query_bytes) = allocated(2048), allocated(8192)
    assert long <= 4.1 * short
    assert long <= 10 * query_bytes


@pytest.mark.card
@pytest.mark.parametrize("option", ["mask", "bias"])
def test_what_broadcasts_is_not_expanded(draw, option):
    q, k, v = draw.qkv(1024, 1024, batch=(8,), heads=(8, 1), features=8)
    tensor = (
        draw.flags(1024, 1024) if option == "mask" else draw.normal(1024, 1024).requires_grad_()
    )
    with poisoned_allocations() as sizes:
        attentile.attention(q.requires_grad_(), k, v, **{option: tensor}).sum().backward()
    assert sum(sizes) < 8 * 8 * 1024 * 1024
