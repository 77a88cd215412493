"""Checks, then times, every contender of a case."""

import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attentile._bench.case import BACKWARD, FORWARD, OURS, Case, Reference
from attentile._bench.memory import peak_bytes
from attentile._bench.timing import CLOCKS, median_seconds

# The accuracy rule: the largest relative error against float64 on normal inputs. Gradients get
# twice as much.
_TOLERANCES = {torch.float32: 2e-6, torch.float16: 7e-4, torch.bfloat16: 5e-3}
# A peer need not meet our accuracy rule, but one this far outside it computes something else.
_PEER_LENIENCY = 20

FASTEST = "fastest peer"  # stands for whichever that is in each row


@dataclass
class Outcome:
    ours: bool
    computes: bool = True
    seconds: float | None = None
    error: float | None = None
    failure: str | None = None  # why it was not timed
    peak_bytes: int | None = None


@dataclass
class Row:
    case: str
    pass_name: str
    groups: Sequence[str]
    operations: float
    outcomes: dict[str, Outcome]

    @property
    def failed(self) -> bool:
        return any(each.ours and each.failure for each in self.outcomes.values())

    @property
    def fastest_peer(self) -> str | None:
        times = {
            name: each.seconds
            for name, each in self.outcomes.items()
            if each.seconds and each.computes and not each.ours
        }
        return min(times, key=times.__getitem__, default=None)

    def ratio(self, name: str) -> float | None:
        """Our speed over a peer's, or the speed of another mode of ours over the default's."""
        other = self.outcomes.get((self.fastest_peer or name) if name == FASTEST else name)
        default = self.outcomes[OURS].seconds
        if other is None or other.seconds is None or default is None:
            return None
        return default / other.seconds if other.ours else other.seconds / default


def measure(
    case: Case,
    device: torch.device,
    passes: Sequence[str],
    peers: Collection[str] | None = None,
    effort: float = 1,
    hide_host: bool = False,
) -> Iterator[Row]:
    """Yields a row for each pass. `peers` limits who runs beside attentile's default mode."""
    hidden = hide_host and device.type == "cuda"
    clock = case.clock or CLOCKS["cuda, host hidden" if hidden else device.type]
    torch.manual_seed(0)
    inputs = case.tensors(device)
    for pass_name in passes:
        differentiated = pass_name != FORWARD and inputs[0].requires_grad
        grad_out = case.gradient(inputs) if differentiated else None
        reference = case.reference(inputs, grad_out)
        tolerance = _TOLERANCES[case.dtype] * case.leniency * (2 if differentiated else 1)
        outcomes, entrants = {}, {}
        for contender in case.contenders(pass_name):
            if peers is not None and contender.name not in (OURS, *peers):
                continue
            ours = contender.name == OURS or contender.mode
            outcome = outcomes[contender.name] = Outcome(ours, contender.computes)
            try:
                # PyTorch warns of every reason for which a back end declines, then raises.
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    timed = case.prepare(contender, pass_name, inputs, grad_out)
                    with timed.setting():
                        results = timed.call()
            # The last two come from a release of a peer that lacks a function or an argument.
            except (RuntimeError, ValueError, AttributeError, TypeError) as error:
                outcome.failure = f"refuses: {str(error).partition(chr(10))[0]}"
                continue
            limit = tolerance * (1 if ours else _PEER_LENIENCY) + 2 * case.noise
            outcome.error = _error(case, reference, results) if contender.computes else None
            if outcome.error is None or outcome.error <= limit:
                entrants[contender.name] = timed
            else:
                outcome.failure = f"wrong: the error is {outcome.error:.2g}; the limit is {limit:g}"
        times = median_seconds(list(entrants.values()), clock, effort * case.effort)
        for (name, timed), seconds in zip(entrants.items(), times, strict=True):
            outcomes[name].seconds = seconds
            if case.weighed:
                with timed.setting():
                    outcomes[name].peak_bytes = peak_bytes(timed.call, device)
        operations = case.operations * (2.5 if pass_name == BACKWARD else 1)
        yield Row(case.label, pass_name, case.groups, operations, outcomes)


def _error(case: Case, reference: Reference, results: Sequence[Any]) -> float:
    """The largest relative error among the samples."""
    dense = [each for each in results if case.fills_result and isinstance(each, Tensor)]
    if not all(each.isfinite().all() for each in dense):
        return math.inf
    errors = [(found - expected).norm() / expected.norm() for found, expected in reference(results)]
    return float(torch.stack(errors).max())
