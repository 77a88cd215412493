import pytest

from attentile._bench import timing


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setitem(timing.CLOCKS, "cpu", timing.CLOCKS["cpu"]._replace(seconds=0.001))
