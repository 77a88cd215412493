"""Times attentile_jax beside jax.nn's two implementations, and beside our kernels from PyTorch.

The cases are those of the benchmark's dense and masks suites, on a GPU if JAX has one. On the CPU
they are smaller, and in float32. On a GPU the host's time is left out, as in that benchmark.
"""

import argparse
import dataclasses
import functools
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"  # or the largest scores find no room

import jax
import jax.numpy as jnp
import torch
from torch.profiler import DeviceType, ProfilerActivity

import attentile_jax
from attentile._bench.attention import AttentionCase
from attentile._bench.case import FORWARD
from attentile._bench.suites import SUITES

ON_GPU = jax.default_backend() == "gpu"
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
OURS, PYTORCH = "attentile_jax", "pytorch"
PEERS = ["xla", "cudnn", PYTORCH] if ON_GPU else ["xla", PYTORCH]

Row = tuple[AttentionCase, bool]  # with the backward pass, or without


def cases_of(suite: str) -> list[AttentionCase]:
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


def _tensors(row: Row, device: torch.device) -> tuple[Sequence[torch.Tensor], Any]:
    case, trains = row
    inputs = case.tensors(device)
    return inputs, case.gradient(inputs) if trains else None


def _arguments(inputs: Sequence[torch.Tensor], grad_out: Any, convert: Any) -> tuple[Any, ...]:
    """The arrays that get gradients, the other arrays, and the cotangent."""
    names = ("query", "key", "value")
    learned = {name: convert(x.transpose(1, 2)) for name, x in zip(names, inputs, strict=False)}
    fixed: dict[str, Any] = {}
    for each in inputs[3:]:
        name = "mask" if each.dtype == torch.bool else "bias"
        (learned if each.requires_grad else fixed)[name] = convert(each)
    return learned, fixed, None if grad_out is None else convert(grad_out.transpose(1, 2))


def _lowered(row: Row, name: str) -> Any:
    peer = functools.partial(jax.nn.dot_product_attention, implementation=name)
    attend = attentile_jax.dot_product_attention if name == OURS else peer

    def step(learned: Any, fixed: Any, cotangent: Any) -> Any:
        def forward(learned: Any) -> Any:
            return attend(**learned, **fixed, is_causal=row[0].causal)

        if cotangent is None:
            return forward(learned)
        out, pull_back = jax.vjp(forward, learned)
        return out, pull_back(cotangent)

    def abstract(tensor: torch.Tensor) -> Any:
        return jax.ShapeDtypeStruct(tensor.shape, str(tensor.dtype).removeprefix("torch."))

    return jax.jit(step).lower(*_arguments(*_tensors(row, torch.device("meta")), abstract))


def compile_all(rows: Sequence[Row], names: Sequence[str], autotune: bool) -> list[dict[str, Any]]:
    """For each row, the programs of those that take it and have the memory for it."""
    # Untuned, XLA's own kernels for products would be a weaker peer than cuBLAS's.
    untuned = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    options = untuned if ON_GPU and not autotune else {}
    limit = jax.devices()[0].memory_stats()["bytes_limit"] if ON_GPU else float("inf")

    def compiled(row: Row, name: str) -> Any:
        try:
            program = _lowered(row, name).compile(options)
        except (RuntimeError, ValueError) as error:
            if name == OURS:
                raise
            print(f"{name} refuses {row[0].label}: {str(error).splitlines()[0][:100]}")
            return None
        return program if program.memory_analysis().temp_size_in_bytes < 0.9 * limit else None

    with ThreadPoolExecutor(1 if autotune else os.cpu_count()) as pool:
        jobs = [{name: pool.submit(compiled, row, name) for name in names} for row in rows]
    return [{name: job.result() for name, job in each.items() if job.result()} for each in jobs]


def _from_pytorch(case: AttentionCase, inputs: Sequence[Any], grad_out: Any) -> Callable[[], Any]:
    attend = next(case.contenders(FORWARD)).function
    learned = [each for each in inputs if each.requires_grad]
    if grad_out is None:
        return functools.partial(attend, *(each.detach() for each in inputs))
    return lambda: torch.autograd.grad(attend(*inputs), learned, grad_out)


def _wait(results: Any) -> Any:
    jax.block_until_ready(results)
    if ON_GPU:
        torch.cuda.synchronize()
    return results


def _seconds_on_cpu(turns: Sequence[Callable[[], Any]]) -> Iterator[float]:
    for turn in turns:
        time.sleep(0.1)  # XLA frees the last turn's memory on another thread
        start = time.perf_counter()
        _wait(turn())
        yield time.perf_counter() - start


def _seconds_on_gpu(turns: Sequence[Callable[[], Any]]) -> Iterator[float]:
    """How long each turn keeps the GPU busy, with all of its kernels, copies and fills.

    Events cannot be recorded on XLA's stream, but PyTorch's profiler sees every stream.
    """
    marker = torch.zeros(1, device=DEVICE)
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profile:
        for turn in turns:
            _wait(turn())
            _wait(marker.cos_())
    events = (each for each in profile.events() if each.device_type == DeviceType.CUDA)
    busy = latest = 0.0
    for event in sorted(events, key=lambda each: each.time_range.start):
        if "cos_kernel" in event.name:
            yield busy * 1e-6
            busy = 0.0
        elif event.time_range.end > latest:
            busy += event.time_range.end - max(event.time_range.start, latest)
            latest = event.time_range.end


def _largest_error(ours: Any, theirs: Any) -> float:
    leaves = ([torch.from_dlpack(x) for x in jax.tree.leaves(each)] for each in (ours, theirs))
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    return float(torch.stack([norm(a - b) / norm(b) for a, b in zip(*leaves, strict=True)]).max())


def measure(row: Row, programs: dict[str, Any], options: Any) -> dict[str, float]:
    """The median seconds of a call. The functions take turns, and another starts each round."""
    tensors = _tensors(row, DEVICE)
    arguments = _arguments(*tensors, lambda x: jnp.from_dlpack(x.detach().contiguous()))
    calls = {name: functools.partial(program, *arguments) for name, program in programs.items()}
    if PYTORCH in options.peers:
        calls[PYTORCH] = _from_pytorch(row[0], *tensors)
    results = {name: _wait(call()) for name, call in calls.items()}
    for name in results.keys() - {OURS, PYTORCH}:
        if not (gap := _largest_error(results[OURS], results[name])) <= (0.03 if ON_GPU else 1e-4):
            print(f"In the next row, {name} differs from us by {gap:.2g}")
    order = deque(calls)
    names: list[str] = []
    for _ in range(options.rounds):
        names += order
        order.rotate()
    seconds = (_seconds_on_gpu if ON_GPU else _seconds_on_cpu)([calls[name] for name in names])
    times = list(zip(names, seconds, strict=True))
    return {name: statistics.median(t for each, t in times if each == name) for name in calls}


def report(title: str, rows: Sequence[Row], programs: Sequence[Any], options: Any) -> None:
    print(f"\n{title:62}{'us':>8}", *(f"{name:>7}" for name in options.peers))
    ratios: dict[str, list[float]] = {name: [] for name in options.peers}
    for row, each in zip(rows, programs, strict=True):
        seconds = measure(row, each, options)
        for name in seconds.keys() & ratios:
            ratios[name].append(seconds[name] / seconds[OURS])
        cells = (f"{ratios[name][-1]:7.2f}" if name in seconds else f"{'-':>7}" for name in ratios)
        print(f"{row[0].label:62}{seconds[OURS] * 1e6:8.0f}", *cells, flush=True)
    means = (statistics.geometric_mean(each or [float("nan")]) for each in ratios.values())
    print(f"{'geometric mean':70}", *(f"{mean:7.2f}" for mean in means))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    suites = ["dense", "masks"]
    parser.add_argument("--suite", nargs="+", choices=suites, default=suites)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=5 if ON_GPU else 3)
    parser.add_argument("--autotune", action="store_true", help="let XLA tune its GPU kernels")
    options = parser.parse_args()

    tables = {
        f"{suite}, {passes}": [(case, passes != "forward") for case in cases_of(suite)]
        for suite in options.suite
        for passes in ("forward", "forward and backward")
    }
    names = [OURS, *(name for name in options.peers if name != PYTORCH)]
    every_row = [row for rows in tables.values() for row in rows]
    programs = iter(compile_all(every_row, names, options.autotune))
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}. After our time is how many")
    print("times as long each peer takes; pytorch is our own kernels, called from PyTorch.")
    for title, rows in tables.items():
        report(title, rows, [next(programs) for _ in rows], options)


if __name__ == "__main__":
    main()
