from pathlib import Path

import pytest
from setups import BF16, LIMITS, describe
from variants import PORTABLE_ON_HOPPER

from paged_prefill import PagedAttention, Tuning


def parameters_of(item):
    """Empty for the tests of other folders, which pytest passes to the hook below too."""
    return item.callspec.params if hasattr(item, "callspec") and item.path.parent == Path(__file__).parent else {}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps the tests of each variant or rarer geometry on one parallel worker, so that no other compiles it too."""
    on_hopper = any(parameters_of(item).get("kernel") == "hopper" for item in items)
    kept = []
    for item in items:
        kernel, geometry, variant = map(parameters_of(item).get, ("kernel", "geometry", "variant"))
        if kernel and variant:
            if on_hopper and kernel == "portable" and variant not in PORTABLE_ON_HOPPER:
                continue
            item.add_marker(pytest.mark.xdist_group(f"{kernel}-{variant.name}"))
        elif kernel and describe(geometry) and geometry != BF16:
            item.add_marker(pytest.mark.xdist_group(f"{kernel}-{describe(geometry)}"))
        kept.append(item)
    items[:] = kept


@pytest.fixture
def make_attention(device, kernel):
    def make(geometry=BF16, splits=None, share_prefixes=True):
        return PagedAttention(geometry, LIMITS, device, kernel, share_prefixes, Tuning(splits=splits))

    return make


@pytest.fixture
def attention(make_attention):
    return make_attention()


@pytest.fixture
def layer(variant, device, kernel):
    """The attention of the test's variant."""
    return variant.attention(device, kernel)
