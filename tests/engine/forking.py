"""Gives each call a process of its own without importing vLLM again, which is slow. An engine alters its process."""

import faulthandler
import gc
import importlib
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import get_context

WATCHDOG_SECONDS = 480


@contextmanager
def forking_host(modules, environment):
    """Yields a function that calls "module.function" in a fork of a process that has imported the modules.

    What the fork prints goes to pytest's capture, so a failure shows the engine's log.
    """
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=_prepare, initargs=(modules, environment)) as host:
        yield lambda name, *args, **kwargs: host.submit(_call_in_fork, name, args, kwargs).result()


def _prepare(modules, environment):
    os.environ.update(environment)
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # vLLM collects garbage several times as it starts, and would walk every module each time.


def _call_in_fork(name, args, kwargs):
    with ProcessPoolExecutor(1, get_context("fork")) as fork:
        process = fork.submit(os.getpid).result()
        try:
            return fork.submit(_call, name, args, kwargs).result()
        finally:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)  # An engine is slow to shut down, and a failed one may never.


def _call(name, args, kwargs):
    faulthandler.dump_traceback_later(WATCHDOG_SECONDS, exit=True)
    module, function = name.split(".")
    return getattr(importlib.import_module(module), function)(*args, **kwargs)
