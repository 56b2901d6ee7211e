"""The text that `eval` reads: a user's file, or prose that comes with Python."""

import json
from collections.abc import Sequence
from pathlib import Path

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
DEFAULT_FIELDS = ("prompt", "text")
BUILT_IN_CHARACTERS = (1500, 300, 6000, 80, 2500, 700, 12_000, 1100)


def read_prompts(path: Path, fields: Sequence[str] = ()) -> list[str]:
    """One prompt for each line that is not blank. Raises a one-line ValueError."""
    is_json = path.suffix.lower() in JSON_LINES_SUFFIXES
    if fields and not is_json:
        raise ValueError(f"{path}: --field needs JSON Lines, in a file that ends in .jsonl")
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    prompts = []
    for number, line in enumerate(lines, 1):
        try:
            if text := _decode(line).strip():
                prompts.append(_prompt_in(text, fields) if is_json else text)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not prompts:
        raise ValueError(f"{path}: there are no prompts")
    return prompts


def with_shots(prompts: Sequence[str], shots: int) -> list[str]:
    """Puts the first `shots` prompts in front of each of the others."""
    if shots >= len(prompts):
        raise ValueError(f"--shots {shots} leaves none of the {len(prompts)} prompts")
    return ["\n\n".join([*prompts[:shots], prompt]) for prompt in prompts[shots:]]


def prose() -> str:
    """Python's language reference."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    return " ".join(dict.fromkeys(part for part in paragraphs if part[:1].isupper() and part.endswith(".")))


def built_in_prompts() -> list[str]:
    """Passages of mixed lengths that do not overlap."""
    text, prompts = prose(), list[str]()
    while len(text) > (size := BUILT_IN_CHARACTERS[len(prompts) % len(BUILT_IN_CHARACTERS)]):
        prompts.append(text[:size])
        text = text[size:].partition(". ")[2]
    return prompts


def _decode(line: bytes) -> str:
    if b"\0" not in line:  # UTF-16 would pass for UTF-8.
        try:
            return line.decode("utf-8-sig")
        except UnicodeDecodeError:
            pass
    raise ValueError("not UTF-8 text")


def _prompt_in(line: str, fields: Sequence[str]) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.colno}). Each line must hold one whole value") from None
    if isinstance(record, str) and not fields:
        parts = {"the prompt": record}
    elif isinstance(record, dict):
        names = fields or [name for name in DEFAULT_FIELDS if name in record][:1] or DEFAULT_FIELDS[:1]
        if missing := [name for name in names if name not in record]:
            raise ValueError(f"no field {missing[0]!r}. Choose among {', '.join(record) or 'none'} with --field")
        parts = {f"field {name!r}": record[name] for name in names}
    else:
        raise ValueError("expected an object" if fields else "expected a string or an object")
    for name, part in parts.items():
        if not isinstance(part, str) or not part.strip():
            raise ValueError(f"{name} must be text that is not empty, not {json.dumps(part)[:40]}")
    return "\n".join(parts.values())
