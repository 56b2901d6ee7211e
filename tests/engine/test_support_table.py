"""docs/support.md says what the backend declares, and has a row for every question that vLLM asks."""

import re
from pathlib import Path


def test_the_table_is_true_and_complete(on_cpu, tiny_llama):
    page = (Path(__file__).parents[2] / "docs/support.md").read_text()
    rows = re.findall(r"^\| [^|]+ \| `(\w+)` \| ([^|]+) \|", page, re.MULTILINE)

    assert {hook: set(served.split(", ")) for hook, served in rows} == on_cpu("declarations.declarations", tiny_llama)
