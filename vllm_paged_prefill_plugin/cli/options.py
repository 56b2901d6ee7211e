"""What every command shares: the results file and one-line errors."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from pydantic_core import to_json

JsonPath = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Write the results here, afresh as each one arrives.")
]


def fail(message: object, code: int = 2) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(code)


def save(record: Any, path: Path | None) -> None:
    """Write a dataclass to the `--json` file, if there is one."""
    if not path:
        return
    # A file is replaced in one step, so that a kill never leaves half of it. A device or a link is written in place.
    in_place = path.is_symlink() or (path.exists() and not path.is_file())
    draft = path if in_place else path.with_name(f"{path.name}.part")
    try:
        draft.write_bytes(to_json(asdict(record), indent=1, inf_nan_mode="strings") + b"\n")
        if not in_place:
            draft.replace(path)
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
