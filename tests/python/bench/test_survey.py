"""The suite of random calls."""

import dataclasses
import json

import pytest
import torch

from attentile.__main__ import main
from attentile._bench import command, report, survey
from attentile._bench.attention import AttentionCase
from attentile._bench.measure import Outcome, Row
from attentile._bench.suites import Suite


def labels(seed):
    return [case.label for case in survey.draw(seed, 20)]


def test_the_seed_chooses_the_calls():
    assert labels(1) == labels(1)
    assert not set(labels(1)) & set(labels(2))


def test_the_calls_cover_their_ranges():
    cases = survey.draw(0, 600)
    dense = [case for case in cases if isinstance(case, AttentionCase)]
    assert len(dense) < len(cases)
    assert {case.dtype for case in dense} == {torch.float16, torch.bfloat16, torch.float32}
    assert {case.layout for case in dense} == {"BHLD", "BLHD", "LBHD", "BHDL", "fused"}
    keys, features = ({getattr(case, name) for case in dense} for name in ("keys", "features"))
    assert (min(keys), max(keys), min(features), max(features)) == (8, 16384, 16, 512)
    assert any(each % 2 for each in features)
    assert any(case.heads > case.key_heads for case in dense)
    assert any(case.queries > case.keys for case in dense)
    assert any(case.queries == 1 for case in dense)
    for option in ("causal", "window", "mask", "bias", "softcap", "dropout", "value_features"):
        assert any(getattr(case, option) for case in dense), option


def test_only_calls_that_take_the_fastest_peer_long_enough_count():
    def row(case, ours, *peers):
        times = dict(zip(("attentile", "a", "b"), (ours, *peers), strict=True))
        outcomes = {
            name: Outcome(name == "attentile", seconds=time and time * 1e-6)
            for name, time in times.items()
        }
        return Row(case, "forward", (), 1, outcomes)

    rows = [row("fast", 50, 100, None), row("slow", 100, 500, 50), row("tiny", 99, 29, 500)]
    text = report.worst_ratios(report.Table(Suite("T", "", "cuda", ()), "forward", rows))
    assert "2 of 3 calls take the fastest peer at least 30 us; 1 of those are under 0.95x" in text
    assert "geometric mean 1.000x" in text
    assert text.index("| slow") < text.index("| fast ")
    assert "tiny" not in text


@pytest.mark.per_device
def test_drawn_calls_are_checked_and_timed(family, monkeypatch, tmp_path, capsys):
    def draw(seed):
        dense = (case for case in survey.draw(seed, 60) if isinstance(case, AttentionCase))
        small = [case for case in dense if case.queries * case.keys * case.heads < 20_000]
        return [dataclasses.replace(case, batch=2, dtype=family.dtype) for case in small[:6]]

    if not family.gpu:
        monkeypatch.setattr(survey._Dense, "clock", None)
    monkeypatch.setattr(command, "SUITES", [Suite("T", "", family.device, (), draw=draw)])
    path = tmp_path / "results.json"
    assert main(["bench", "--seed", "3", "--effort", "0.01", "--json", str(path)]) == 0
    for table in json.loads(path.read_text())["tables"]:
        assert [row["case"] for row in table["rows"]] == [case.label for case in draw(3)]
        for row in table["rows"]:
            assert sum(each["seconds"] is not None for each in row["contenders"].values()) > 1
    assert capsys.readouterr().out.count("of 6 calls") == 2
