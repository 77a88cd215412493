"""The benchmark's results as Markdown tables and as JSON."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from attentile._bench.case import OURS
from attentile._bench.measure import FASTEST, Outcome, Row
from attentile._bench.suites import Suite

_WORST_SHOWN = 15
_SHORTEST_COUNTED = 30e-6  # a quicker call mostly measures the launch of its kernels
_SLOW = 0.95


@dataclass
class Summary:
    group: str
    contender: str
    rows: int
    geometric_mean: float
    worst: float
    worst_case: str


@dataclass
class Table:
    """One pass of one suite."""

    suite: Suite
    pass_name: str
    rows: list[Row]

    @property
    def title(self) -> str:
        return f"Suite {self.suite.name}, {self.pass_name}: {self.suite.title}"

    @property
    def units(self) -> "Units":
        return UNITS[self.suite.units or self.suite.device_type]

    @property
    def others(self) -> list[str]:
        """Every contender but our default mode."""
        names = (name for row in self.rows for name in row.outcomes if name != OURS)
        return list(dict.fromkeys(names))

    def summaries(self) -> list[Summary]:
        found, names = [], self.others
        if len({row.fastest_peer for row in self.rows} - {None}) > 1:
            names.append(FASTEST)
        for group in dict.fromkeys(group for row in self.rows for group in row.groups):
            for name in names:
                ratios = {
                    row.case: ratio
                    for row in self.rows
                    if group in row.groups and (ratio := row.ratio(name)) is not None
                }
                if ratios:
                    mean = statistics.geometric_mean(ratios.values())
                    worst, case = min((ratio, case) for case, ratio in ratios.items())
                    found.append(Summary(group, name, len(ratios), mean, worst, case))
        return found


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table whose first column is text and whose others are figures."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        figures = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
        return "| " + " | ".join([cells[0].ljust(widths[0]), *figures]) + " |"

    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return [line(header), line(rule), *map(line, rows)]


@dataclass(frozen=True)
class Units:
    time: str
    seconds: float
    rate: str
    operations: float

    def time_of(self, outcome: Outcome | None) -> str:
        if outcome is None or outcome.seconds is None:
            return "-" if outcome is None else str(outcome.failure).partition(":")[0]
        return f"{outcome.seconds / self.seconds:.1f}"

    def rate_of(self, outcome: Outcome, row: Row) -> str:
        if outcome.seconds is None:
            return "-"
        return f"{row.operations / outcome.seconds / self.operations:.0f}"


UNITS = {
    "cuda": Units("us", 1e-6, "TFLOP/s", 1e12),
    "cpu": Units("ms", 1e-3, "GFLOP/s", 1e9),
    "calls": Units("us", 1e-6, "calls/ms", 1e3),
}


def error_of(outcome: Outcome) -> str:
    return "-" if outcome.error is None else f"{outcome.error:.1e}"


def ratio_of(row: Row, name: str) -> str:
    ratio = row.ratio(name)
    return "-" if ratio is None else f"{ratio:.2f}x"


def failures(rows: Sequence[Row]) -> list[str]:
    return [
        f"FAILED {name}, {row.case}, {row.pass_name}: {outcome.failure}"
        for row in rows
        for name, outcome in row.outcomes.items()
        if outcome.ours and outcome.failure
    ]


def peak_memory(rows: Sequence[Row]) -> list[str]:
    lines = []
    for row in rows:
        peaks = [
            f"{name} {outcome.peak_bytes / 2**20:.1f} MiB"
            for name, outcome in row.outcomes.items()
            if outcome.peak_bytes is not None
        ]
        if peaks:
            lines.append(f"{row.case}, peak memory: {', '.join(peaks)}")
    return lines


def as_text(table: Table) -> str:
    units = table.units
    header = ["case", "error", units.rate, f"{OURS} {units.time}"]
    for name in table.others:
        header += f"{name} {units.time}", "ratio"
    body = []
    for row in table.rows:
        ours = row.outcomes[OURS]
        cells = [row.case, error_of(ours), units.rate_of(ours, row), units.time_of(ours)]
        for name in table.others:
            cells += units.time_of(row.outcomes.get(name)), ratio_of(row, name)
        body.append(cells)
    summaries = [
        f"{each.group}, {each.contender}: geometric mean {each.geometric_mean:.3f}x over "
        f"{each.rows} rows; worst {each.worst:.3f}x ({each.worst_case})"
        for each in table.summaries()
    ]
    notes = [*summaries, *peak_memory(table.rows), *failures(table.rows)]
    return "\n".join([table.title, "", *markdown(header, body), "", *notes])


def worst_ratios(table: Table) -> str:
    """For random calls, which are too many to list."""
    units, counted = table.units, []
    for row in table.rows:
        name, ratio = row.fastest_peer, row.ratio(FASTEST)
        if name and ratio and (row.outcomes[name].seconds or 0) >= _SHORTEST_COUNTED:
            counted.append((ratio, name, row))
    counted.sort(key=lambda each: each[0])
    header = ["case", f"{OURS} {units.time}", FASTEST, f"peer {units.time}", "ratio"]
    body = []
    for _, name, row in counted[:_WORST_SHOWN]:
        ours, peer = (units.time_of(row.outcomes[each]) for each in (OURS, name))
        body.append([row.case, ours, name, peer, ratio_of(row, name)])
    ratios = [ratio for ratio, _, _ in counted]
    summary = (
        f"{len(ratios)} of {len(table.rows)} calls take the fastest peer at least "
        f"{_SHORTEST_COUNTED * 1e6:g} us; {sum(ratio < _SLOW for ratio in ratios)} of those are "
        f"under {_SLOW}x"
    )
    if ratios:
        summary += f"; geometric mean {statistics.geometric_mean(ratios):.3f}x"
    return "\n".join([table.title, "", *markdown(header, body), "", summary, *failures(table.rows)])


def as_json(table: Table) -> dict[str, Any]:
    def outcome_json(row: Row, name: str) -> dict[str, Any]:
        outcome = row.outcomes[name]
        finite = outcome.error is not None and math.isfinite(outcome.error)
        return {
            "seconds": outcome.seconds,
            "error": outcome.error if finite else None,
            "ratio": row.ratio(name),
            "failure": outcome.failure,
            "peak_bytes": outcome.peak_bytes,
        }

    return {
        "suite": table.suite.name,
        "device": table.suite.device_type,
        "pass": table.pass_name,
        "rows": [
            {
                "case": row.case,
                "operations": row.operations,
                "contenders": {name: outcome_json(row, name) for name in row.outcomes},
            }
            for row in table.rows
        ],
        "summaries": [dataclasses.asdict(each) for each in table.summaries()],
    }
