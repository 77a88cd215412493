"""Repeats a call that needs no gradient without looking at its arguments in Python again.

Once a front end has checked a call and run it, it has a Shortcut learn it. A later call is a repeat
if it has the same options and its tensors have the same types, devices and sizes, but for the
length of a growing cache. The library compares those itself, through DLPack, and still validates
every call. Whatever is no repeat, or fails, takes the usual way, which gives the errors.
"""

import marshal
from collections.abc import Hashable, Mapping
from typing import Any, Generic

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attentile._dispatch import is_watched, needs_dispatcher
from attentile._explain import explaining
from attentile._native.entry import Entry, Options, Plan, Tensors
from attentile._native.library import WORKSPACE_TOO_SMALL
from attentile._native.pattern import CAN_MATCH, Pattern
from attentile._storage import PLAIN_TYPES

# A call with more queries is no decoding step, and may never come again. Learning takes longer than
# a call, so it waits until the next one has as many, as in a model's next layer.
_FEW_QUERIES = 16
_MOST_KEYS = 256
_MOST_REPEATS = 4  # for each key
# A repeat keeps its workspace's size when the cache shrinks, so that must be of no concern.
_MOST_WORKSPACE_BYTES = 32 << 20
_PLAIN_OPTIONS = (type(None), bool, int, float, str)

_is_compiling = torch.compiler.is_compiling
_is_autocast_enabled = torch._C._is_any_autocast_enabled


class Shortcut(Generic[Options]):
    """Repeats calls of an entry whose first input is q.

    Args:
        growing_axes: for some of the inputs, by index, the axis from the end whose size may change.
            It must have no effect on the results' layouts.
    """

    def __init__(self, entry: Entry[Options], growing_axes: Mapping[int, int]) -> None:
        self._entry = entry
        self._growing_axes = growing_axes
        self._repeats: dict[Hashable, tuple[tuple[Pattern, Plan], ...]] = {}
        self._latest: tuple[Hashable, int] = None, 0  # a call, and how often in a row it came

    def run(self, key: Hashable, inputs: tuple[Any, ...]) -> list[Any] | None:
        """The entry's results, or None if the call is no repeat. `key` holds all its options."""
        if _is_compiling():
            return None
        try:
            key = exact_key(key)
            repeats = self._repeats.get(key)
            if repeats is None or is_unusual():
                return None
            for x in inputs:
                if x is not None and (
                    type(x) not in PLAIN_TYPES
                    or x.is_neg()
                    or (x.requires_grad and torch.is_grad_enabled())
                ):
                    return None
            entry = self._entry
            for pattern, plan in repeats:
                words = entry.copy_block(plan.block)
                if pattern.fill(inputs, words):
                    break
            else:
                return None
        except (TypeError, ValueError, RuntimeError):  # an odd option or tensor
            return None
        status, results = entry.launch(plan, words)
        if status == WORKSPACE_TOO_SMALL:
            self._repeats[key] = tuple(each for each in repeats if each[1] is not plan)
        return None if status else results

    def learn(self, key: tuple[Any, ...], inputs: Tensors, options: Options) -> None:
        """For a call that has succeeded, and in which `key` alone decided `options`."""
        q: Any = inputs[0]
        if not CAN_MATCH or _is_compiling() or needs_dispatcher(inputs):
            return
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
            return
        if is_unusual() or not _has_kernels(q) or not is_plain(key):
            return
        exact = exact_key(key)
        if q.shape[-2] > _FEW_QUERIES and not self._comes_a_second_time((exact, q.shape)):
            return
        plan = self._entry.plan_for_repeats(inputs, options)
        if plan.workspace_bytes > _MOST_WORKSPACE_BYTES:
            return
        if len(self._repeats) >= _MOST_KEYS:
            self._repeats.clear()
        earlier = self._repeats.get(exact, ())[: _MOST_REPEATS - 1]
        pattern = Pattern(inputs, self._entry.input_offsets, self._growing_axes)
        self._repeats[exact] = ((pattern, plan), *earlier)
        self._latest = None, 0

    def _comes_a_second_time(self, call: Hashable) -> bool:
        """True only once in a row of calls, so that one which cannot be learned is tried once."""
        latest, count = self._latest
        count = count + 1 if call == latest else 1
        self._latest = call, count
        return count == 2


def is_unusual() -> bool:
    """Whether a front end would do more with any call than hand it to the library."""
    return (
        is_watched()
        or _is_autocast_enabled()
        or explaining.report is not None
        or forward_ad._current_level >= 0
    )


def _has_kernels(q: Tensor) -> bool:
    return q.is_cpu or (q.is_cuda and q.dtype != torch.float64)


def exact_key(options: Any) -> bytes:
    """Tells 8 from 8.0, which `==` does not. Most types that are not plain raise ValueError."""
    return marshal.dumps(options, 2)  # later formats also record which objects are shared


def is_plain(option: object) -> bool:
    """A tensor, for one, could change its value and stay the same key."""
    return all(map(is_plain, option)) if type(option) is tuple else type(option) in _PLAIN_OPTIONS
