"""An object in a process of its own, whose output goes to a log. vLLM's engines need one each."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from pty import STDERR_FILENO, STDOUT_FILENO
from typing import Any

SHUTDOWN_SECONDS = 15


class BadInputError(Exception):
    """Reaches the caller as it is, since its message says all and the log adds nothing."""


class RemoteError(Exception):
    def __init__(self, message: str, log: Path) -> None:
        super().__init__(message)
        self.log = log


class Remote:
    """Calls `make` in the background. Its result serves every later call, and is closed at the end.

    `context` is one of multiprocessing's.
    """

    def __init__(self, name: str, make: Callable[[], Any], log: Path, context: Any) -> None:
        self.name, self._log = name, log
        log.write_bytes(b"")
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, make, log))
        self._process.start()

    def call(self, method: str, *arguments: Any) -> Any:
        self.ask(method, *arguments)
        return self.reply()

    def ask(self, method: str, *arguments: Any) -> None:
        """Does not wait, so that several processes can work at once. `reply` gives the results in order."""
        with suppress(BrokenPipeError):  # `reply` says why the process ended.
            self._connection.send((method, arguments))

    def reply(self) -> Any:
        # Forked processes inherit the pipe, so it can outlive the process that answers on it.
        with suppress(EOFError, ConnectionResetError):
            while self._process.is_alive() and not self._connection.poll(1):
                pass
            if self._connection.poll():
                fault, result = self._connection.recv()
                if isinstance(fault, BadInputError):
                    raise fault
                if fault:
                    raise RemoteError(f"{self.name} failed: {fault}", self._log)
                return result
        self._process.join()
        raise RemoteError(f"{self.name} exited with code {self._process.exitcode}", self._log)

    def close(self) -> None:
        self._process.terminate()
        self._process.join(SHUTDOWN_SECONDS)
        with suppress(ProcessLookupError):  # Whatever is left of an engine's own processes would hold the GPU.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()


def _serve(connection: Connection, make: Callable[[], Any], log: Path) -> None:
    os.setpgrp()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with log.open("ab") as file:
        for descriptor in (STDOUT_FILENO, STDERR_FILENO):
            os.dup2(file.fileno(), descriptor)
    try:
        with closing(make()) as server:
            while True:
                method, arguments = connection.recv()
                connection.send((None, getattr(server, method)(*arguments)))
    except BadInputError as error:
        connection.send((error, None))
    except Exception as error:
        traceback.print_exc()
        connection.send((f"{type(error).__name__}: {error}", None))


def _end_with_parent() -> None:
    """A command that is killed must leave no engine on the GPU."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(0, signal.SIGKILL)
