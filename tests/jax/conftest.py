import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other processes share the card
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import jax
import pytest

pytest.register_assert_rewrite("formulas")

import formulas  # noqa: E402
import native  # noqa: E402

if native.EMULATED:
    native.import_for_the_emulator()

_HAS_GPU = jax.default_backend() == "gpu" and "sm80" in native.INFO["kernels"]


def pytest_runtest_setup(item):
    formulas.random.seed(0)
    if item.get_closest_marker("card") and not _HAS_GPU:
        pytest.skip("needs a card")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def devices(request):
    """The devices of one kind. The first is the default until the test ends."""
    is_gpu = request.param == "gpu"
    if not (_HAS_GPU or native.EMULATED if is_gpu else not native.EMULATED):
        pytest.skip(f"no {request.param} kernels in this build or machine")
    found = jax.devices("gpu" if is_gpu and _HAS_GPU else "cpu")
    with jax.default_device(found[0]):
        yield found
