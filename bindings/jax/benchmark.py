"""Times attentile_jax beside jax.nn's two implementations, and beside our kernels from PyTorch.

The cases are those of the benchmark's dense and masks suites, on a GPU if JAX has one.

    python bindings/jax/benchmark.py [--suite dense masks]
"""

import argparse
import dataclasses
import functools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card

import jax
import jax.numpy as jnp
import torch

import attentile_jax
from attentile._bench.attention import AttentionCase
from attentile._bench.case import FORWARD
from attentile._bench.suites import SUITES

ON_GPU = jax.default_backend() == "gpu"
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
OURS, PYTORCH = "attentile_jax", "ours from PyTorch"
PEERS = ("xla", "cudnn") if ON_GPU else ("xla",)
ROUNDS, SECONDS = 5, 0.05  # of each function's turn

# Takes a number of calls, and returns when the device has finished them.
Runner = Callable[[int], Any]


def _cases(suite: str) -> list[AttentionCase]:
    (found,) = (each for each in SUITES if each.name == suite)
    cases = [case for case in found.cases if isinstance(case, AttentionCase)]
    if ON_GPU:
        return cases
    small = (
        dataclasses.replace(
            case,
            dtype=torch.float32,
            batch=2 if case.mask else 1,
            heads=2 * case.heads // case.key_heads,
            key_heads=2,
        )
        for case in cases
        if case.queries <= 4096
    )
    return list({case.label: case for case in small}.values())


def _runner(call: Callable[[], Any], wait: Callable[[Any], Any]) -> Runner:
    """Nothing waits between calls, so the host's time counts only where it starves the device."""

    def run(calls: int) -> Any:
        for _ in range(calls - 1):
            call()
        return wait(call())

    return run


def _from_pytorch(case: AttentionCase, inputs: Sequence[Any], grad_out: Any) -> Runner:
    attend = next(case.contenders(FORWARD)).function

    def call() -> Any:
        with torch.set_grad_enabled(grad_out is not None):
            out = attend(*inputs)
        if grad_out is None:
            return out
        return torch.autograd.grad(out, [each for each in inputs if each.requires_grad], grad_out)

    return _runner(call, lambda _: ON_GPU and torch.cuda.synchronize())


def _to_jax(tensor: torch.Tensor) -> jax.Array:
    return jnp.from_dlpack(tensor.detach().contiguous())


def _from_jax(attend: Any, case: AttentionCase, inputs: Sequence[Any], grad_out: Any) -> Runner:
    learned = {
        name: _to_jax(each.transpose(1, 2))
        for name, each in zip(("query", "key", "value"), inputs, strict=False)
    }
    fixed: dict[str, jax.Array] = {}
    for each in inputs[3:]:
        (learned if each.requires_grad else fixed)["mask" if case.mask else "bias"] = _to_jax(each)

    @jax.jit
    def step(learned: Any, fixed: Any, cotangent: Any) -> Any:
        def forward(learned: Any) -> Any:
            return attend(**learned, **fixed, is_causal=case.causal)

        if cotangent is None:
            return forward(learned)
        out, pull_back = jax.vjp(forward, learned)
        return out, pull_back(cotangent)

    cotangent = None if grad_out is None else _to_jax(grad_out.transpose(1, 2))
    return _runner(lambda: step(learned, fixed, cotangent), jax.block_until_ready)


def _seconds(run: Runner, calls: int) -> float:
    start = time.perf_counter()
    run(calls)
    return (time.perf_counter() - start) / calls


def _largest_error(ours: Any, theirs: Any) -> float:
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
    wide = ((one.astype(jnp.float32), other.astype(jnp.float32)) for one, other in pairs)
    errors = [jnp.linalg.norm(one - other) / jnp.linalg.norm(other) for one, other in wide]
    return float(jnp.stack(errors).max())


def _measure(case: AttentionCase, trains: bool) -> dict[str, float]:
    """The median seconds of each function that takes the case. They take turns."""
    inputs = case.tensors(DEVICE)
    given = (case, inputs, case.gradient(inputs) if trains else None)
    runners = {OURS: _from_jax(attentile_jax.dot_product_attention, *given)}
    runners[PYTORCH] = _from_pytorch(*given)
    runners[PYTORCH](1)
    ours = runners[OURS](1)
    for name in PEERS:
        peer = functools.partial(jax.nn.dot_product_attention, implementation=name)
        run = _from_jax(peer, *given)
        try:
            theirs = run(1)
        except (RuntimeError, ValueError) as error:  # no memory, or no kernel for the shape
            print(f"  {name} fails on the next case: {str(error).splitlines()[0][:100]}")
            continue
        if not (gap := _largest_error(ours, theirs)) <= (0.03 if ON_GPU else 1e-4):
            print(f"  the results of {name} differ from ours by {gap:.2g} in the next case")
        runners[name] = run
    calls = {name: max(round(SECONDS / _seconds(run, 1)), 1) for name, run in runners.items()}
    rounds = [{name: _seconds(runners[name], calls[name]) for name in calls} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in runners}


def _report(suite: str, trains: bool) -> None:
    others = (*PEERS, PYTORCH)
    print(
        f"\n{suite}, {'forward and backward' if trains else 'forward'}: our time in microseconds,"
    )
    print(f"and how many times as long these take: {', '.join(others)}")
    ratios: dict[str, list[float]] = {name: [] for name in others}
    for case in _cases(suite):
        seconds = _measure(case, trains)
        if ON_GPU:
            torch.cuda.empty_cache()
        for name in seconds.keys() & others:
            ratios[name].append(seconds[name] / seconds[OURS])
        cells = (f"{ratios[name][-1]:8.2f}" if name in seconds else f"{'-':>8}" for name in others)
        print(f"{case.label:62}{seconds[OURS] * 1e6:10.0f}{''.join(cells)}", flush=True)
    means = (statistics.geometric_mean(each or [float("nan")]) for each in ratios.values())
    print(f"{'geometric mean':72}{''.join(f'{mean:8.2f}' for mean in means)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["dense", "masks"]
    parser.add_argument("--suite", nargs="+", choices=names, default=names)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in parser.parse_args().suite:
        _report(name, trains=False)
        _report(name, trains=True)
