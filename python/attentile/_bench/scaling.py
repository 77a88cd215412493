"""python -m attentile bench --scaling: how time and memory grow at ten times the length."""

import argparse
import dataclasses
import json
import math
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from attentile import attention, linear_attention
from attentile._bench import machine, report
from attentile._bench.case import BACKWARD, FORWARD, OURS, Case, Contender, Reference
from attentile._bench.measure import measure
from attentile._bench.samples import on_samples
from attentile._native.library import has_gpu

GROWTH = 10
_CHECKED_ROWS = 32


@dataclasses.dataclass(frozen=True)
class ScalingCase(Case):
    """Causal attention of one kind: "softmax", "window", "decode" or "linear"."""

    device_type: str
    kind: str
    heads: int
    key_heads: int
    length: int
    features: int
    window: int = 1024
    weighed = True

    @property
    def label(self) -> str:
        sizes = f"H{self.heads}/{self.key_heads} L{self.length} D{self.features}"
        return f"{self.kind} {self.type_name} {sizes}"

    @property
    def passes(self) -> Sequence[str]:
        return (FORWARD,) if self.kind == "decode" else (FORWARD, BACKWARD)

    @property
    def queries(self) -> int:
        return 1 if self.kind == "decode" else self.length

    @property
    def operations(self) -> float:
        """In proportion to the arithmetic that the formula needs."""
        if self.kind in ("decode", "linear"):
            return self.length
        band = min(self.window, self.length) if self.kind == "window" else self.length
        return band * self.length - band * (band - 1) / 2

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        sizes = [(self.heads, self.queries), *[(self.key_heads, self.length)] * 2]
        return [self.normal(device, 1, *each, self.features).requires_grad_() for each in sizes]

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        yield Contender(OURS, self.run)

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        """The last rows of the last head see the most keys, and lie at the largest offsets."""
        k, v = (each.detach()[0, -1].double() for each in inputs[1:])
        rows = operator.itemgetter((0, -1, slice(-_CHECKED_ROWS, None)))
        compare = on_samples(lambda q: self.formula(q, k, v), rows, inputs[:1], grad_out)
        return lambda results: compare(results[:1])

    def run(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        if self.kind == "linear":
            return linear_attention(q, k, v, causal=True)
        window = (self.window - 1, 0) if self.kind == "window" else None
        return attention(q, k, v, causal=True, window=window)

    def formula(self, last_queries: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys = torch.arange(self.length, device=k.device)
        distance = keys[-len(last_queries) :, None] - keys
        hidden = (distance < 0) | ((distance >= self.window) & (self.kind == "window"))
        scores: Tensor = last_queries @ k.mT
        if self.kind == "linear":
            return scores.masked_fill(hidden, 0) @ v
        scores = scores / math.sqrt(self.features)
        return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v


# The lengths are those of the other suites.
CASES = [
    ScalingCase(torch.float32, "cpu", "softmax", 2, 2, 4096, 64),
    ScalingCase(torch.float32, "cpu", "window", 4, 4, 4096, 64),
    ScalingCase(torch.bfloat16, "cpu", "decode", 32, 8, 32768, 128),
    ScalingCase(torch.float32, "cpu", "linear", 16, 16, 4096, 64),
    ScalingCase(torch.bfloat16, "cuda", "softmax", 16, 16, 16384, 128),
    ScalingCase(torch.bfloat16, "cuda", "window", 64, 64, 4096, 128),
    ScalingCase(torch.bfloat16, "cuda", "decode", 32, 8, 131072, 128),
    ScalingCase(torch.bfloat16, "cuda", "linear", 8, 8, 65536, 128),
]


def _rows(case: ScalingCase, passes: Sequence[str], effort: float) -> Iterator[dict[str, Any]]:
    grown = dataclasses.replace(case, length=case.length * GROWTH)
    device = torch.device(case.device_type)
    before = list(measure(case, device, passes, effort=effort))
    # Its calls are long enough to need few repeats.
    after = measure(grown, device, passes, effort=effort / 3)
    for rows in zip(before, after, strict=True):
        outcomes = [row.outcomes[OURS] for row in rows]
        yield {
            "case": case.label,
            "device": case.device_type,
            "pass": rows[0].pass_name,
            "errors": [each.error for each in outcomes],
            "failed": "; ".join(each.failure for each in outcomes if each.failure),
            "seconds": [each.seconds for each in outcomes],
            "expected_time_growth": grown.operations / case.operations,
            "bytes": [each.peak_bytes for each in outcomes],
            "expected_memory_growth": grown.queries / case.queries,
        }


def _cells(row: dict[str, Any]) -> list[str]:
    cells = [f"{row['device']} {row['case']}, {row['pass']}"]
    if row["failed"]:
        return [*cells, f"FAILED, {row['failed']}", *"-" * 8]
    cells.append(f"{max(row['errors']):.1e}")
    for (short, long), unit, expected in (
        (row["seconds"], 1e-3, row["expected_time_growth"]),
        (row["bytes"], 1 << 20, row["expected_memory_growth"]),
    ):
        growth = f"{long / short:.1f}x" if short else "-"
        cells += [f"{short / unit:.2f}", f"{long / unit:.2f}", growth, f"{expected:.1f}x"]
    return cells


def run(options: argparse.Namespace) -> int:
    """Returns 1 if a result was wrong."""
    devices = ("cpu", "cuda") if has_gpu() else ("cpu",)
    rows: list[dict[str, Any]] = []
    for case in CASES:
        passes = [name for name in case.passes if name in options.passes]
        chosen = options.rows.search(f"{case.device_type} {case.label}")
        if passes and chosen and case.device_type in devices:
            print(f"scaling: {case.device_type} {case.label}", file=sys.stderr, flush=True)
            rows += _rows(case, passes, options.effort)
    if not rows:
        raise SystemExit(f"bench: no case matches --rows '{options.rows.pattern}'")
    machines = {row["device"]: machine.describe(row["device"]) for row in rows}
    header = ["case", "error", "ms", f"at {GROWTH} L", "growth", "expected"]
    header += ["MiB", f"at {GROWTH} L", "growth", "expected"]
    print(*machines.values(), "Memory is the peak beyond the inputs.\n", sep="\n")
    print(*report.markdown(header, [_cells(row) for row in rows]), sep="\n")
    if options.json:
        results = {"machines": machines, "scaling": rows}
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    return int(any(row["failed"] for row in rows))
