"""The benchmark and the demo."""

import contextlib
import dataclasses
import functools
import json
import math
import time

import pytest
import torch

import attentile
from attentile.__main__ import main
from attentile._bench import command, timing
from attentile._bench.attention import contenders, reference
from attentile._bench.attention.case import AttentionCase, Pattern
from attentile._bench.measure import measure
from attentile._bench.suite import Suite
from attentile._bench.suites import all_suites
from attentile._bench.varlen import VarlenCase

pytestmark = pytest.mark.per_device


@pytest.fixture
def bench(family, monkeypatch, tmp_path):
    """Runs the command on a small suite. Returns its exit status and its tables."""
    shape = (2, 4, 2, 200, 200, 64)
    small = AttentionCase(family.dtype, *shape, token_major=True, peers=[_peer(family)])
    monkeypatch.setattr(timing, "_CPU_SECONDS", 0.01)
    # Several blocks of rows, as in the real suites.
    monkeypatch.setattr(reference, "_BLOCK_ELEMENTS", 30_000)

    def run(*arguments, changes=({"causal": True}, {})):
        cases = [dataclasses.replace(small, **each) for each in changes]
        suite = Suite("T", "small", family.device, cases)
        monkeypatch.setattr(command, "all_suites", lambda: {"T": suite})
        status = main(["bench", "--json", str(tmp_path / "results.json"), *arguments])
        return status, json.loads((tmp_path / "results.json").read_text())["tables"]

    return run


def _peer(family):
    return "flash" if family.device == "cuda" else "pytorch"


def test_ratios_and_means_follow_from_the_times(family, bench, capsys):
    peer = _peer(family)
    status, tables = bench("--peers", peer)
    assert status == 0
    assert [table["pass"] for table in tables] == ["forward", "backward"]
    printed = capsys.readouterr()
    assert "[2/2]" in printed.err
    for table in tables:
        results = [row["contenders"] for row in table["rows"]]
        ratios = [each[peer]["seconds"] / each["attentile"]["seconds"] for each in results]
        assert [each[peer]["ratio"] for each in results] == pytest.approx(ratios)
        (summary,) = table["summaries"]
        assert summary["geometric_mean"] == pytest.approx(math.sqrt(math.prod(ratios)))
        assert summary["worst"] == pytest.approx(min(ratios))
        assert f"geometric mean {summary['geometric_mean']:.3f}x" in printed.out
    assert tables[1]["rows"][0]["operations"] == 2.5 * 4 * 2 * 4 * 200 * 200 * 64 / 2


def test_packed_sequences(family):
    case = VarlenCase(family.dtype, (70, 200, 33), 2, 64, causal=True)
    for row in measure(case, torch.device(family.device), case.passes, effort=0.01):
        assert not row.failed
        assert row.ratio("loop") > 0


def test_masks_and_bias(bench):
    band = Pattern("band", lambda item, head, query, key: (query - key).abs() < 10 + 40 * item)
    kinds = ({"pattern": band}, {"bias": "fixed"}, {"bias": "learned"})
    status, tables = bench(changes=[each | {"peers": ["pytorch"]} for each in kinds])
    assert status == 0
    for table in tables:
        assert all(row["contenders"]["pytorch"]["ratio"] > 0 for row in table["rows"])
    masked, full, _ = (row["operations"] for row in tables[0]["rows"])
    assert masked / full == pytest.approx((200 * 19 - 90 + 200 * 99 - 2450) / (2 * 200 * 200))


@pytest.mark.per_device("cpu")
def test_a_case_may_force_a_kernel(bench):
    status, (table,) = bench("--pass", "forward", changes=[{"kernel": "abacus"}, {}])
    forced, free = (row["contenders"]["attentile"]["failure"] for row in table["rows"])
    assert status == 1
    assert "abacus" in forced
    assert free is None


def test_a_wrong_result_is_not_timed(bench, monkeypatch, capsys):
    monkeypatch.setattr(contenders, "attention", functools.partial(attentile.attention, scale=0.13))
    status, tables = bench("--peers", "--rows", "causal")
    assert status == 1
    for table in tables:
        (row,) = table["rows"]
        assert row["contenders"]["attentile"]["seconds"] is None
    assert "FAILED attentile" in capsys.readouterr().out


@pytest.mark.per_device("cpu")
def test_a_peer_may_refuse(bench, monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("No available kernel")

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", refuse)
    status, (table,) = bench("--pass", "forward")
    assert status == 0
    assert table["rows"][0]["contenders"]["pytorch"]["failure"] == "refuses: No available kernel"


@pytest.mark.per_device("cpu")
def test_plot(bench, tmp_path):
    pytest.importorskip("matplotlib")
    bench("--plot", str(tmp_path / "rates.svg"))
    assert "Suite T, backward" in (tmp_path / "rates.svg").read_text()


@pytest.mark.per_device("cpu")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rows", "L999"], "no case matches"),
        (["--peers", "abacus"], "no peer abacus"),
        (["--plot", "absent/rates.png"], "absent is not a folder"),
    ],
)
def test_bad_options(bench, arguments, message):
    with pytest.raises(SystemExit, match=message):
        bench(*arguments)


@pytest.mark.per_device("cpu")
def test_contenders_take_turns_at_going_first(family):
    order = []

    def timed(name, seconds):
        def setting():
            order.append(name)
            return torch.no_grad()

        return timing.Timed(lambda: time.sleep(seconds), setting)

    times = timing.median_seconds([timed("a", 0.002), timed("b", 0.05)], torch.device("cpu"), 0.4)
    assert "".join(order) == "ab" + "ab" + "ba" + "ab"
    assert 0.002 <= times[0] < 0.05 <= times[1]


def test_the_suites_keep_their_rows():
    labels = {name: [case.label for case in suite.cases] for name, suite in all_suites().items()}
    assert {name: len(set(rows)) for name, rows in labels.items()} == {
        "A": 23,
        "B": 3,
        "C": 5,
        "D": 8,
        "DC": 6,
        "E": 8,
        "F": 14,
        "G": 14,
        "H": 11,
        "O": 13,
        "P": 23,
        "S": 5,
        "V": 8,
    }
    assert labels["A"][-1] == "bfloat16 B1 H8/8 L16384 D256 causal"


@pytest.mark.slow
def test_demo(family, monkeypatch, capsys):
    monkeypatch.setattr("attentile._bench.demo.has_gpu", lambda: family.device == "cuda")
    monkeypatch.setattr(timing, "_CPU_ROUNDS", 1)
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert f"kernel: {family.device}" in printed
    assert printed.count("| attentile") >= 2
    assert "| pytorch" in printed


@pytest.mark.card
@pytest.mark.per_device("cuda")
def test_hiding_the_host_keeps_the_card_waiting(family):
    idle = []

    def slow_host():
        time.sleep(0.001)
        idle.append(torch.cuda.current_stream().query())

    functions = [timing.Timed(slow_host, contextlib.nullcontext)]
    timing.median_seconds(functions, torch.device(family.device), 1, hide_host=True)
    assert not all(idle)
