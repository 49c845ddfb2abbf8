"""Key-value caches for incremental decoding: one that grows, and one of fixed size for CUDA graphs."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

KeyValueCache = dict[nn.Module, tuple[Tensor, Tensor]]
"""The keys and values of each attention module, each [batch, heads, length, head_width].

Pass the same dict, initially empty, to every decoding step.
"""


class StaticCache(KeyValueCache):
    """A cache whose tensors keep their addresses and shapes, so that one CUDA graph can replay every step."""

    def __init__(self, cache: KeyValueCache, self_attentions: Iterable[nn.Module], step_count: int) -> None:
        """Copy `cache`, with room for `step_count` more positions in the entries of `self_attentions`."""
        super().__init__(cache)
        for attention in self_attentions:
            keys, values = cache[attention]
            self[attention] = functional.pad(keys, (0, 0, 0, step_count)), functional.pad(values, (0, 0, 0, step_count))
        self.position = torch.full((1,), keys.shape[2], device=keys.device)
        """The index that the next step writes, [1]. The decoder state increments it."""
        self._indices = torch.arange(keys.shape[2] + step_count, device=keys.device)

    def build_mask(self) -> Tensor:
        """Return the mask of the positions up to and including `position`, [1, 1, capacity]."""
        return (self._indices <= self.position).view(1, 1, -1)


def append_to_cache(cache: KeyValueCache, attention: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Add the new `keys` and `values` of `attention` to `cache`, and return those of all positions."""
    if isinstance(cache, StaticCache):
        for cached, new in zip(cache[attention], (keys, values), strict=True):
            cached.index_copy_(2, cache.position, new)
    elif entry := cache.get(attention):
        cache[attention] = torch.cat([entry[0], keys], 2), torch.cat([entry[1], values], 2)
    else:
        cache[attention] = keys, values
    return cache[attention]
