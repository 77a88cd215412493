import collections
import os

import pytest
import torch

pytest.register_assert_rewrite("support")

from support.emulator import EMULATED  # noqa: E402
from support.families import FORCED, UNFORCED, UNFUSED  # noqa: E402
from support.tensors import Source  # noqa: E402


def pytest_configure():
    # Two threads at least, so that work is still split among them.
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(torch.get_num_threads() // int(workers), 2))


def _share_among_narrower_instruction_sets(items):
    """The widest runs every case of a test. The others take turns, and the rest is `long`."""
    narrower = [family for family in FORCED if family.available and not family.gpu][:-1]
    cases = collections.Counter()
    for item in items:
        family = item.callspec.params.get("family") if hasattr(item, "callspec") else None
        if family in narrower:
            if narrower[cases[item.function, family.name] % len(narrower)] != family:
                item.add_marker(pytest.mark.long)
            cases[item.function, family.name] += 1


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(items):
    _share_among_narrower_instruction_sets(items)
    for item in items if EMULATED else []:
        marks = {mark.name for mark in item.iter_markers()}
        # On a real GPU, float64 goes to PyTorch's operators.
        if "gpu" not in marks or marks & {"card", "large", "slow"} or "float64" in item.name:
            item.add_marker(pytest.mark.skip(reason="not for the emulator"))


def _parameter(family):
    marks = [pytest.mark.gpu] if family.gpu else []
    if not family.available:
        marks.append(pytest.mark.skip(reason=f"no {family.name} kernels in this build or machine"))
    return pytest.param(family, id=family.name, marks=marks)


def pytest_generate_tests(metafunc):
    """A test that uses `family` runs on every kernel family in turn, unless a mark says otherwise.

    `per_device` leaves the choice to the library, on both devices or on those that it names.
    `also_unforced` adds the library's choice on the GPU, which may differ between the two passes.
    `also_unfused` adds the GPU's unfused kernels.
    `gpu` leaves out the CPU's families.
    """
    if "family" not in metafunc.fixturenames:
        return
    families = FORCED
    if mark := metafunc.definition.get_closest_marker("per_device"):
        families = [UNFORCED[device] for device in mark.args or UNFORCED]
    elif metafunc.definition.get_closest_marker("also_unforced"):
        families = [*FORCED, UNFORCED["cuda"]]
    elif metafunc.definition.get_closest_marker("gpu"):
        families = [family for family in FORCED if family.gpu]
    if not mark and metafunc.definition.get_closest_marker("also_unfused"):
        families = [*families, UNFUSED]
    metafunc.parametrize("family", [_parameter(family) for family in families], indirect=True)


@pytest.fixture
def family(request, monkeypatch):
    for name, value in request.param.environment.items():
        if value is None:
            monkeypatch.delenv(name, raising=False)
        else:
            monkeypatch.setenv(name, str(value))
    torch.manual_seed(0)
    yield request.param
    if request.param.device == "cuda":
        torch.cuda.synchronize()  # a kernel's fault belongs to the test that launched it
        if torch.cuda.memory_reserved() > 1 << 30:
            torch.cuda.empty_cache()  # other test processes share the card


@pytest.fixture
def draw(family):
    return Source(family.device, family.dtype)


@pytest.fixture
def set_threads():
    """torch.set_num_threads, until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
