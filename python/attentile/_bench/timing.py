"""Times several functions against each other.

They take turns in rotating order, so that a drift in clock speed or in the machine's load falls on
all alike. Each one's time is the median of all its calls.
"""

import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_GPU_PAUSE_SECONDS = 0.01  # lets the card's power draw settle, so that no turn inherits a throttle
_FLUSH_BYTES = 256 << 20
_HEAD_START_CYCLES = 6_000_000  # about 3 ms
_BRIEF_HEAD_START_CYCLES = 500_000

Setting = Callable[[], contextlib.AbstractContextManager[Any]]


class Timed(NamedTuple):
    call: Callable[[], Any]
    setting: Setting


class Clock(NamedTuple):
    """Each function gets `rounds` turns, which together take about `seconds`."""

    time_calls: Callable[[Callable[[], Any], int], list[float]]
    rounds: int
    seconds: float
    most_calls: int = sys.maxsize  # in one turn


def median_seconds(functions: Sequence[Timed], clock: Clock, effort: float) -> list[float]:
    """The functions must have been called once before. `effort` multiplies the number of turns."""

    def turn(function: Timed, calls: int) -> list[float]:
        with function.setting():
            return clock.time_calls(function.call, min(max(calls, 1), clock.most_calls))

    seconds = clock.seconds / clock.rounds
    calls = [round(seconds / max(turn(each, 1)[0], 1e-5)) for each in functions]
    samples: list[list[float]] = [[] for _ in functions]
    for first in range(max(round(clock.rounds * effort), 1)):
        for step in range(len(functions)):
            index = (first + step) % len(functions)
            samples[index] += turn(functions[index], calls[index])
    return [statistics.median(each) for each in samples]


def time_on_host(call: Callable[[], Any], calls: int) -> list[float]:
    samples = []
    for _ in range(calls):
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return samples


@functools.cache
def _flush_buffer() -> Tensor:
    return torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")


def time_on_gpu(call: Callable[[], Any], calls: int, hide_host: bool = False) -> list[float]:
    """Nothing synchronises between calls, so the host's time counts where it starves the card."""
    event = functools.partial(torch.cuda.Event, enable_timing=True)
    events = [(event(), event()) for _ in range(calls)]
    flush = _flush_buffer()
    torch.cuda.synchronize()
    time.sleep(_GPU_PAUSE_SECONDS)
    call()  # wakes the host's threads and the card after the pause
    for start, end in events:
        if hide_host:
            torch.cuda._sleep(_HEAD_START_CYCLES)  # no public function idles the card
        flush.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in events]


def time_kernels_briefly(call: Callable[[], Any], calls: int) -> list[float]:
    """Hides the host with no pause, and with no longer a head start than the host needs."""
    events: list[tuple[Any, Any]] = []
    flush, cycles = _flush_buffer(), _BRIEF_HEAD_START_CYCLES
    while len(events) < calls:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(cycles)
        flush.zero_()
        start.record()
        call()
        end.record()
        if start.query() and cycles < _HEAD_START_CYCLES:  # the card may have waited for the host
            cycles *= 4
        else:
            events.append((start, end))
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in events]


BRIEF_CLOCK = Clock(time_kernels_briefly, 1, 0.004, 5)

CLOCKS = {
    "cpu": Clock(time_on_host, 7, 0.35),
    "cuda": Clock(time_on_gpu, 3, 0.025),
    # Keeps the card waiting while each call is enqueued, so that only its kernels count.
    "cuda, host hidden": Clock(functools.partial(time_on_gpu, hide_host=True), 3, 0.025, 7),
}
