"""Deterministic samples of a test split. They are the same for every model, and a larger one contains a smaller."""

import hashlib
import random
from collections.abc import Callable, Sequence
from functools import cache

from bench.data.corpus import Dialogue, Turn


@cache
def get_sample_order(dialogue_count: int) -> tuple[int, ...]:
    """Return a fixed permutation of `range(dialogue_count)`. Every sample is a prefix of it."""
    return tuple(sorted(range(dialogue_count), key=lambda index: hashlib.sha256(str(index).encode()).digest()))


def get_sample_indices(dialogue_count: int, sample_size: int | None) -> frozenset[int]:
    """Return the dialogue indices in the sample of `sample_size`, or all indices if `sample_size` is None."""
    return frozenset(get_sample_order(dialogue_count)[:sample_size])


def contains_sample(sample_size: int | None, other_size: int | None) -> bool:
    """Return whether the sample of `sample_size` contains that of `other_size`. None denotes the entire split."""
    return sample_size is None or (other_size is not None and other_size <= sample_size)


def sample_turn_indices(
    dialogues: Sequence[Dialogue], is_scored: Callable[[Turn], bool], seed: int = 0, sample_size: int | None = None
) -> list[tuple[int, int]]:
    """Return `(dialogue index, turn index)` for one random scored turn of each dialogue in the sample of `sample_size`.

    Turns that every task scores are preferred. With `seed` 0, the dialogues have the order of `get_sample_order`.
    """
    order = list(get_sample_order(len(dialogues))[:sample_size])
    if seed:
        random.Random(seed).shuffle(order)
    sample = []
    for dialogue_index in order:
        turns = dialogues[dialogue_index].turns
        if indices := [index for index, turn in enumerate(turns) if is_scored(turn)]:
            preferred_indices = [index for index in indices if turns[index].labels and turns[index].is_reply]
            sample.append(
                (dialogue_index, random.Random(f"{seed} {dialogue_index}").choice(preferred_indices or indices))
            )
    return sample
