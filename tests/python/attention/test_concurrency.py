"""Threads, CUDA streams and graphs, and several devices."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attentile
from support.check import assert_follows_formula, assert_same_bits, check, with_gradients


def on_gpu(test):
    return pytest.mark.card(pytest.mark.per_device("cuda")(test))


causal = functools.partial(attentile.attention, causal=True)


@pytest.mark.per_device
def test_threads_share_nothing(draw):
    attend = functools.partial(causal, deterministic=True)
    calls = [draw.qkv(100 + index % 2, 300) for index in range(8)]
    expected = [with_gradients(attend, inputs, inputs[0]) for inputs in calls]
    # How the CPU splits a sum depends on the thread count, which a new thread does not inherit.
    threads = (torch.get_num_threads(),)
    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=threads) as pool:
        actual = list(pool.map(lambda each: with_gradients(attend, each, each[0]), calls * 4))
    for results, truth in zip(actual, expected * 4, strict=True):
        assert_same_bits(results, truth)


@on_gpu
def test_side_stream(draw):
    inputs = draw.qkv(300, 300)
    grad_out = draw.like(inputs[0])
    with_gradients(causal, inputs, grad_out)
    late = [torch.full_like(each, torch.nan) for each in (*inputs, grad_out)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would start before its inputs arrive.
        torch.cuda._sleep(100_000_000)
        torch._foreach_copy_(late, [*inputs, grad_out])
        results = with_gradients(causal, late[:3], late[3])
    torch.cuda.synchronize()
    assert_follows_formula(results, inputs, grad_out, causal=True)


def _capture(step):
    """Capturing fails if anything in the step synchronises or allocates behind PyTorch's back."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    return graph, results


@on_gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_graph_replays_with_new_lengths(draw, deterministic):
    inputs = draw.qkv(500, 700, batch=(3,), heads=(16, 4))
    grad_out = draw.like(inputs[0])
    ranges, offsets = draw.int32([[[[0, 700]]]] * 3), draw.int32([0, 0, 0])
    options = {"key_ranges": ranges, "query_offset": offsets, "causal": True}
    attend = functools.partial(attentile.attention, deterministic=deterministic, **options)
    graph, results = _capture(lambda: with_gradients(attend, inputs, grad_out))
    for lengths in ([700, 130, 1], [64, 0, 555]):
        ranges[:, 0, 0, 1] = draw.int32(lengths)
        offsets.copy_(draw.integers(-50, 200, 3))
        for tensor in inputs:
            tensor.copy_(draw.like(tensor))
        graph.replay()
        assert_follows_formula(results, inputs, grad_out, **options)


@on_gpu
def test_graph_scans_its_mask_on_every_replay(draw):
    inputs, mask = draw.qkv(300, 400), draw.flags(300, 400)
    attend = functools.partial(attentile.attention, mask=mask)
    graph, results = _capture(lambda: with_gradients(attend, inputs, inputs[0]))
    for hide in (torch.tril, torch.triu):
        mask.copy_(hide(torch.ones_like(mask)))
        graph.replay()
        assert_follows_formula(results, inputs, inputs[0], mask=mask)


@on_gpu
def test_each_replay_drops_other_weights(draw):
    inputs = draw.qkv()
    graph, out = _capture(lambda: attentile.attention(*inputs, dropout_p=0.5))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


@on_gpu
def test_tensors_on_two_devices(draw):
    q, k, v = draw.qkv()
    with pytest.raises(ValueError, match="v is on cpu and q is on cuda:0"):
        attentile.attention(q, k, v.cpu())


@on_gpu
def test_gpu_that_is_not_current(family, draw):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(family, *(each.to("cuda:1") for each in draw.qkv()), causal=True)
    assert torch.cuda.current_device() == 0
