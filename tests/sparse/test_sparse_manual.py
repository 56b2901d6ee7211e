"""The example in the manual runs, and gives what its picks say."""

import re
from pathlib import Path

from batches import assert_rows_close
from selections import Selection


def test_the_example(device):
    [code] = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/block-sparse.md").read_text(), re.S)
    names = {}
    exec(code, names)
    tensors = [names[name] for name in ("q", "kv_cache", "topk_idx", "block_table")]
    lengths = [names["ints"](values) for values in ([0, 2], [400], [398])]
    assert_rows_close(names["output"], Selection(*tensors, *lengths, 2, 1, 64**-0.5).expected())
