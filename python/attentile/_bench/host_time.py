"""The host's time for a call so small that its arithmetic hardly counts."""

import contextlib
import dataclasses
import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import attentile
from attentile._bench.calls import BACKENDS
from attentile._bench.case import FORWARD, OURS, TRAINING, Case, Contender, Reference, words
from attentile._bench.samples import on_samples
from attentile._bench.timing import Clock, Timed, time_on_host

_CALLS_IN_TURN = 20  # too few to fill a GPU's queue, which would make the host wait
_LENGTH_CHANGES = random.Random(0).sample(list(itertools.product(range(15), range(32))), 15 * 32)
_serial_numbers = itertools.count(1)


@dataclasses.dataclass(frozen=True)
class HostCase(Case):
    """One of attentile's functions beside PyTorch's, on one thread, and not waiting for a GPU."""

    function: str
    shape: tuple[int, int, int]  # heads, length and features of the one sequence
    peers: Sequence[str]
    new_shapes: bool = False  # each call has lengths of its own, near those of `shape`
    passes: Sequence[str] = (FORWARD, TRAINING)
    # Many short turns, so that a burst of noise cannot fall on one contender alone.
    clock = Clock(time_on_host, 100, 1.0, _CALLS_IN_TURN)

    @property
    def label(self) -> str:
        shape = [1, *self.shape]
        return words(self.function, self.type_name, shape, self.new_shapes and "new shapes")

    @property
    def operations(self) -> float:
        return 1

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        return [self.normal(device, 1, *self.shape).requires_grad_() for _ in "qkv"]

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        yield Contender(OURS, getattr(attentile, self.function))
        for name in self.peers:
            setting = BACKENDS.get(name, contextlib.nullcontext)
            yield Contender(name, torch.nn.functional.scaled_dot_product_attention, setting)

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        def formula(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return torch.softmax(q @ k.mT / q.shape[-1] ** 0.5, -1) @ v

        return on_samples(formula, lambda whole: whole, inputs, grad_out)

    def prepare(
        self, contender: Contender, pass_name: str, inputs: Sequence[Tensor], grad_out: Any
    ) -> Timed:
        """Each turn's inputs are made before it starts. The first call's are those given."""
        device, given = inputs[0].device, (inputs, grad_out)
        later = self._new_inputs(device) if self.new_shapes else itertools.repeat(given)
        prepare = functools.partial(super().prepare, contender, pass_name)
        calls = (prepare(*each).call for each in itertools.chain([given], later))
        waiting: Iterator[Any]

        @contextlib.contextmanager
        def turn() -> Iterator[None]:
            nonlocal waiting
            # The list outlives the calls, so that freeing their inputs is not timed.
            prepared = list(itertools.islice(calls, _CALLS_IN_TURN))
            waiting = iter(prepared)
            if device.type == "cuda":
                torch.cuda.synchronize()
            with _one_thread(), contender.setting():
                yield

        return Timed(lambda: next(waiting)(), turn)

    def _new_inputs(self, device: torch.device) -> Iterator[tuple[Sequence[Tensor], Any]]:
        """q, k, v and the result's gradient.

        Tiny shapes are few and must come round again. The stride of the batch, which has one item,
        never does: so nothing that remembers calls can know one of these.
        """
        heads, length, features = self.shape
        for more_queries, more_keys in itertools.cycle(_LENGTH_CHANGES):
            queries, keys = max(length - 14, 2) + more_queries, length + more_keys
            padding = 8 * next(_serial_numbers)
            drawn = (self.normal(device, 1, heads, n, features) for n in (queries, keys, keys))
            views = [x.as_strided(x.shape, (x.numel() + padding, *x.stride()[1:])) for x in drawn]
            yield [each.detach().requires_grad_() for each in views], torch.randn_like(views[0])


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
