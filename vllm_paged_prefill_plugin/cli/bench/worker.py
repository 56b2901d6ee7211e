"""Measure in a process of its own, since a kernel that faults takes its whole CUDA context with it."""

from __future__ import annotations

import multiprocessing
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from .results import Result

if TYPE_CHECKING:
    from .launch import Contender
    from .measure import Trial


class Worker:
    """Runs trials. If a contender ends the process, a new one repeats the trial without it."""

    def __init__(self) -> None:
        self._start()

    def run(self, trial: Trial, contenders: Mapping[str, Contender]) -> Result:
        self._pipe.send((trial, contenders))
        running = None
        with suppress(EOFError, ConnectionResetError):
            while True:
                match self._pipe.recv():
                    case str(name):
                        running = name
                    case MemoryError() as error:
                        raise error
                    case result:
                        return result

        self._process.join()
        ending = f"ended the measuring process with exit code {self._process.exitcode}"
        if running is None:
            raise ChildProcessError(f"building the batch {ending}")
        self._start()
        result = self.run(trial, {name: contender for name, contender in contenders.items() if name != running})
        return replace(result, crashes=result.crashes | {running: ending})

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end,), daemon=True)
        self._process.start()
        far_end.close()


def _serve(pipe: Connection) -> None:
    with suppress(EOFError, BrokenPipeError):  # The command has ended.
        while True:
            trial, contenders = pipe.recv()
            try:
                pipe.send(trial.run(contenders, announce=pipe.send))
            except MemoryError as error:
                pipe.send(error)
