"""python -m attentile bench"""

import argparse
import importlib.util
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from attentile._bench import machine, report, scaling
from attentile._bench.case import PASSES, Case
from attentile._bench.measure import measure
from attentile._bench.report import Table
from attentile._bench.suites import LETTERS, SUITES, Suite
from attentile._native.library import has_gpu

_LEGEND = (
    "A ratio is attentile's speed over the peer's; for another mode of attentile, it is that "
    "mode's speed over the default's.\nThe error is attentile's, relative to float64."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names = list(dict.fromkeys(suite.name for suite in SUITES))
    add("--suite", nargs="+", type=_name, choices=names, help="default: all that can run here")
    add("--scaling", action="store_true", help="instead of the suites: growth with the length")
    add("--pass", dest="passes", nargs="+", choices=PASSES, default=PASSES, help="default: all")
    add("--peers", nargs="*", metavar="NAME", help="such as cudnn or deterministic; default: all")
    add("--rows", type=_pattern, default="", metavar="REGEX", help="only the cases that match")
    add("--seed", type=int, default=0, help="chooses the random calls of the suite survey")
    add("--effort", type=float, default=1.0, help="multiplies the time spent measuring")
    add("--hide-host", action="store_true", help="on a GPU, time only the kernels")
    add("--json", type=Path, metavar="FILE", help="write every figure to this file")
    add("--plot", type=Path, metavar="FILE", help="draw the rates (PNG, SVG or PDF)")


def run(options: argparse.Namespace) -> int:
    """Returns 1 if attentile refused a case or computed it wrongly."""
    if options.scaling:
        if options.suite or options.peers or options.plot or options.hide_host:
            sys.exit("bench: --scaling takes no --suite, --peers, --hide-host or --plot")
        return scaling.run(options)
    chosen = [(suite, _cases(suite, options)) for suite in _suites(options.suite)]
    chosen = [(suite, cases) for suite, cases in chosen if cases]
    _check_options(options, chosen)

    machines = {suite.device_type: machine.describe(suite.device_type) for suite, _ in chosen}
    print(*machines.values(), _LEGEND, sep="\n")
    tables = []
    for suite, cases in chosen:
        for table in _run_suite(suite, cases, options):
            text = report.worst_ratios(table) if suite.draw else report.as_text(table)
            print("\n" + text, flush=True)
            tables.append(table)

    if options.json:
        results = {"machines": machines, "tables": [report.as_json(table) for table in tables]}
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    if options.plot:
        from attentile._bench import plot

        plot.save(tables, "\n".join(machines.values()), options.plot)
    return int(any(row.failed for table in tables for row in table.rows))


def _name(text: str) -> str:
    return LETTERS.get(text, text)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _suites(names: Sequence[str] | None) -> list[Suite]:
    """A name stands for one suite, or for one on each device."""
    suites = []
    for name in dict.fromkeys(names or (suite.name for suite in SUITES)):
        named = [suite for suite in SUITES if suite.name == name]
        able = [suite for suite in named if suite.device_type == "cpu" or has_gpu()]
        if lack := _lack(able):
            if names:
                sys.exit(f"bench: suite {name} needs {lack}")
            print(f"Suite {name} is skipped: it needs {lack}.")
        else:
            suites += able
    return suites


def _lack(able: Sequence[Suite]) -> str | None:
    if not able:
        return "a GPU that this build has kernels for"
    package = able[0].needs
    return package if package and importlib.util.find_spec(package) is None else None


def _passes(case: Case, options: argparse.Namespace) -> list[str]:
    return [name for name in case.passes if name in options.passes]


def _cases(suite: Suite, options: argparse.Namespace) -> list[Case]:
    cases = suite.draw(options.seed) if suite.draw else suite.cases
    matching = (case for case in cases if options.rows.search(case.label))
    return [case for case in matching if _passes(case, options)]


def _check_options(options: argparse.Namespace, chosen: list[tuple[Suite, list[Case]]]) -> None:
    """Finds mistakes before the minutes of measuring rather than after."""
    if not chosen:
        sys.exit(f"bench: no case matches --rows '{options.rows.pattern}' in the chosen passes")
    hides_host = options.hide_host or any(suite.draw for suite, _ in chosen)
    if hides_host and not hasattr(torch.cuda, "_sleep"):
        sys.exit("bench: this release of PyTorch cannot keep a GPU waiting, to time kernels alone")
    known = {
        contender.name
        for _, cases in chosen
        for case in cases
        for pass_name in case.passes
        for contender in case.contenders(pass_name)
    }
    if unknown := ", ".join(sorted(set(options.peers or ()) - known)):
        sys.exit(f"bench: no peer {unknown}; there are {', '.join(sorted(known))}")
    for path in (options.json, options.plot):
        if path and not path.parent.is_dir():
            sys.exit(f"bench: cannot write {path}, since {path.parent} is not a folder")
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        sys.exit("bench: --plot needs matplotlib; install attentile[bench]")


def _run_suite(suite: Suite, cases: list[Case], options: argparse.Namespace) -> list[Table]:
    tables = {name: Table(suite, name, []) for name in PASSES}
    device = torch.device(suite.device_type)
    for number, case in enumerate(cases, start=1):
        _show_progress(f"suite {suite.name} [{number}/{len(cases)}] {case.label}")
        passes = _passes(case, options)
        for row in measure(case, device, passes, options.peers, options.effort, options.hide_host):
            tables[row.pass_name].rows.append(row)
    _show_progress("")
    return [table for table in tables.values() if table.rows]


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)
