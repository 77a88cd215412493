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
from attentile._bench import attention, command, timing
from attentile._bench.attention import AttentionCase, Mask
from attentile._bench.floor import memory_floor
from attentile._bench.measure import measure
from attentile._bench.suites import SUITES, Suite
from attentile._bench.varlen import VarlenCase

pytestmark = pytest.mark.per_device


@pytest.fixture
def bench(family, monkeypatch, tmp_path):
    """Runs the command on a small suite. Returns its exit status and its tables."""
    shape = (2, 4, 2, 200, 200, 64)
    small = AttentionCase(family.dtype, *shape, layout="BLHD", peers=[_peer(family)])
    # Several blocks of rows, as in the real suites.
    monkeypatch.setattr(attention, "_BLOCK_ELEMENTS", 30_000)

    def run(*arguments, changes=({"causal": True}, {})):
        cases = [dataclasses.replace(small, **each) for each in changes]
        suite = Suite("T", "small", family.device, cases)
        monkeypatch.setattr(command, "SUITES", [suite])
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


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_packed_sequences(family, dropout):
    case = VarlenCase(family.dtype, (70, 200, 33), 2, 64, True, dropout, ("loop", "floor"))
    for row in measure(case, torch.device(family.device), case.passes, effort=0.01):
        assert not row.failed
        assert row.ratio("loop") > 0
        assert row.ratio("floor") > 0
        assert row.fastest_peer == "loop"


@pytest.mark.parametrize(
    "change",
    [
        {"causal": True, "queries": 70},
        {"causal": True, "window": 30, "queries": 70},
        {"mask": Mask("padding", lambda item, head, query, key: key < 150 + item)},
        {"dropout": 0.1},
        {"value_features": 24, "layout": "LBHD"},
        {"layout": "fused", "spread": 2},
        {"layout": "BHDL"},
        {"softcap": 2.0, "causal": True, "peers": ["unfused"]},
    ],
    ids=lambda change: "-".join(change),
)
def test_an_option_means_the_same_to_every_contender(bench, change):
    status, tables = bench("--effort", "0.01", changes=[{"peers": ["pytorch", "unfused"]} | change])
    assert status == 0
    for table in tables:
        assert all(each["seconds"] for each in table["rows"][0]["contenders"].values())


@pytest.mark.per_device("cpu")
def test_too_much_dropout_is_wrong(bench, monkeypatch):
    def attend(*inputs, **options):
        return attentile.attention(*inputs, **options | {"dropout_p": 0.5})

    monkeypatch.setattr(attention, "attention", attend)
    assert bench("--peers", changes=[{"dropout": 0.1}])[0] == 1


@pytest.mark.per_device("cpu")
@pytest.mark.parametrize(("pass_name", "times"), [("forward", 1), ("backward", 2)])
def test_the_floor_moves_each_tensor_once(family, pass_name, times):
    q, k, v = torch.ones(4, 10, 8), torch.ones(2, 30, 8), torch.ones(2, 30, 16)
    written = memory_floor(pass_name).function(q, k, v)
    assert 2 * written.nbytes == times * 4 * (320 + 480 + 960 + 640)


def test_masks_and_bias(bench):
    band = Mask("band", lambda item, head, query, key: (query - key).abs() < 10 + 40 * item)
    kinds = ({"mask": band}, {"bias": "fixed"}, {"bias": "learned"})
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
    monkeypatch.setattr(attention, "attention", functools.partial(attentile.attention, scale=0.13))
    status, tables = bench("--peers", "--rows", "causal")
    assert status == 1
    for table in tables:
        (row,) = table["rows"]
        assert row["contenders"]["attentile"]["seconds"] is None
    assert "FAILED attentile" in capsys.readouterr().out


@pytest.mark.per_device("cpu")
@pytest.mark.parametrize("error", [RuntimeError, AttributeError])
def test_a_peer_may_refuse_or_lack_a_function(bench, monkeypatch, error):
    def refuse(*args, **kwargs):
        raise error("No available kernel")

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

    clock = timing.Clock(timing.time_on_host, rounds=2, seconds=0.02)
    times = timing.median_seconds([timed("a", 0.002), timed("b", 0.05)], clock, 1.5)
    assert "".join(order) == "ab" + "ab" + "ba" + "ab"
    assert 0.002 <= times[0] < 0.05 <= times[1]


@pytest.mark.parametrize("suite", SUITES, ids=lambda suite: f"{suite.name}-{suite.device_type}")
def test_a_label_names_one_row(suite):
    cases = suite.draw(0) if suite.draw else suite.cases
    assert len({case.label for case in cases}) == len(cases) > 0


def test_the_first_releases_commands_choose_the_same_suites(monkeypatch):
    chosen = []
    monkeypatch.setattr(command, "has_gpu", lambda: True)
    monkeypatch.setattr(command.machine, "describe", str)
    monkeypatch.setattr(command, "_run_suite", lambda suite, *_: chosen.append(suite.name) or [])
    main(["bench", "--suite", "A", "O", "--peers", "cudnn", "deterministic"])
    assert chosen == ["dense", "odd-shapes"]
    main(["bench", "--suite", *"BCDEFGPVH", "DC", "S"])
    assert " ".join(chosen[2:]) == (
        "float32 masks decode linear products sparse portable packed cpu decode-cpu sparse-cpu"
    )


def test_a_suite_that_cannot_run_says_what_it_needs(monkeypatch):
    monkeypatch.setattr(command, "has_gpu", lambda: False)
    with pytest.raises(SystemExit, match="suite dense needs a GPU"):
        main(["bench", "--suite", "dense"])
    monkeypatch.setattr(command, "SUITES", [Suite("T", "", "cpu", [], needs="abacus")])
    with pytest.raises(SystemExit, match="suite T needs abacus"):
        main(["bench", "--suite", "T"])


@pytest.mark.slow
def test_demo(family, monkeypatch, capsys):
    monkeypatch.setattr("attentile._bench.demo.has_gpu", lambda: family.device == "cuda")
    monkeypatch.setitem(timing.CLOCKS, "cpu", timing.CLOCKS["cpu"]._replace(rounds=1))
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
    timing.median_seconds(functions, timing.CLOCKS["cuda, host hidden"], 1)
    assert not all(idle)
