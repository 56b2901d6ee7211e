from functools import partial

import pytest

from paged_prefill import block_sparse_attention


@pytest.fixture
def attend(kernel):
    return partial(block_sparse_attention, kernel=kernel)
