"""What the benchmark commands share: selection by name, the results file and one-line errors."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

Layers = Annotated[int | None, typer.Option(min=1, help="Layers in the cache.", show_default="a power of two up to 32")]
Seconds = Annotated[float, typer.Option(min=0, help="Time to spend on a case's timed turns.")]
Tflops = Annotated[float, typer.Option(min=1, help="The GPU's 16-bit rate, for the floor.")]
TerabytesPerS = Annotated[float, typer.Option(min=0.01, help="The GPU's memory bandwidth, for the floor.")]
Only = Annotated[str, typer.Option(metavar="REGEX", help="Run only what has a name that this matches.")]
JsonPath = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Write the results here, afresh as each one arrives.")
]


def fail(message: object, code: int = 2) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(code)


def select(names: Iterable[str], only: str) -> set[str]:
    try:
        matches = set(filter(re.compile(only).search, names))
    except re.error as error:
        fail(f"--only {only!r} is not a regular expression: {error}")
    return matches or fail(f"--only {only!r} matches nothing")


def save(record: Any, path: Path | None) -> None:
    """Write a dataclass to the `--json` file, if there is one."""
    if not path:
        return
    # A file is replaced in one step, so that a kill never leaves half of it. A device or a link is written in place.
    in_place = path.is_symlink() or (path.exists() and not path.is_file())
    draft = path if in_place else path.with_name(f"{path.name}.part")
    try:
        draft.write_text(json.dumps(asdict(record), indent=1) + "\n")
        if not in_place:
            draft.replace(path)
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
