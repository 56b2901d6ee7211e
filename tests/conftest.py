"""Runs the same tests on a GPU where there is one, and in Triton's interpreter where there is none."""

import faulthandler
import os
import sys

import interpreting
import pytest
import torch

HAS_GPU = torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and torch.version.hip is None and torch.cuda.get_device_capability() == (9, 0)
WATCHDOG_SECONDS = 120 if HAS_GPU else 600
TERMINAL = pytest.StashKey[int]()

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
    interpreting.speed_up()

pytest.register_assert_rewrite("batches")


def pytest_configure(config):
    config.addinivalue_line("markers", "memcheck: small enough to run under compute-sanitizer")
    # The interpreter computes with NumPy, which warns of the infinities that the kernels rely on.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")
    config.stash[TERMINAL] = os.dup(sys.__stderr__.fileno())  # Captured output is lost when the watchdog exits.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture
def watchdog(pytestconfig):
    """Prints the stack and ends the process if a test hangs: no exception can interrupt a deadlocked kernel."""
    faulthandler.dump_traceback_later(WATCHDOG_SECONDS, exit=True, file=pytestconfig.stash[TERMINAL])
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture
def device(watchdog):
    yield torch.device("cuda" if HAS_GPU else "cpu")
    if HAS_GPU:
        torch.cuda.synchronize()  # A hang or a fault is charged to the test that launched it.
        torch.cuda.empty_cache()  # Parallel workers share the GPU's memory.


@pytest.fixture(params=["hopper", "portable"] if HAS_HOPPER else ["portable"])
def kernel(request):
    return request.param
