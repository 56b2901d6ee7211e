"""Multi-item scoring as the library's `ItemPattern`."""

import torch
from torch import Tensor

from paged_prefill import ItemPattern
from paged_prefill.flashinfer.arrays import Arrays, as_int32, check_each
from paged_prefill.flashinfer.sizes import Sizes


def item_pattern(arrays: Arrays, sizes: Sizes, listed_places: Tensor, stride: int) -> ItemPattern:
    """The last request's row of `listed_places` may be short of `stride`, and with one request `stride` may be 0."""
    prefix_lens = arrays.tensors["prefix_len_ptr"]
    requests, device, listed = prefix_lens.shape[0], prefix_lens.device, listed_places.numel()
    if not stride and requests <= 1:
        stride = listed
    if not (listed_places.is_cpu or listed_places.device == device):
        raise ValueError(f"token_pos_in_items_ptr must be on {device} or the host, not on {listed_places.device}")
    missing = requests * stride - listed
    if not 0 <= missing <= stride:
        raise ValueError(
            f"token_pos_in_items_ptr must have a row of token_pos_in_items_len ({stride}) entries for each of the "
            f"{requests} requests, but has {listed} entries"
        )
    if (known := arrays.values.get("prefix_len_ptr")) is not None:
        check_each("prefix_len_ptr", "not be negative", known < 0)
        if sizes.lengths is not None:
            wanted = sizes.lengths - known
            wanted[-1:] += missing
            check_each("token_pos_in_items_ptr", "have an entry for each key after the prefix", wanted > stride)
    [places] = as_int32(token_pos_in_items_ptr=listed_places).values()
    places = arrays.upload(places)
    if missing:
        places = torch.nn.functional.pad(places, (0, missing))
    return ItemPattern(prefix_lens, places.view(requests, stride))
