"""Pads batches to a few shapes, because a CUDA graph accepts only the shape that it was captured with."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from bench.nn.batching import PAD, Arrays, PaddingSide

Shapes = dict[str, tuple[int, ...]]
"""The shape of each array of a batch."""

MAX_BUCKETS = 16
INITIAL_BUCKETS = 4
SHORT_DIMENSION = 16
"""A dimension that never exceeds this size has its maximum size in every bucket."""
ALIGNMENT = 8
HEADROOM = 1.05
"""The factor on the largest bucket's item counts, which depend on how an epoch is shuffled."""


def get_shapes(arrays: Arrays) -> Shapes:
    return {name: array.shape for name, array in arrays.items()}


def pad_arrays(arrays: Arrays, shapes: Shapes, sides: Mapping[str, PaddingSide]) -> Arrays:
    """Return `arrays` extended to `shapes`, with -1 in integer arrays and 0 in others.

    The first dimension is extended at its end, and the others on the side that `sides` gives for the array.
    """
    padded_arrays = dict(arrays)
    for name, array in arrays.items():
        if array.shape != shapes[name]:
            padded = np.full(shapes[name], PAD if array.dtype.kind == "i" else 0, array.dtype)
            inner_slices = (slice(-size, None) if sides[name] == "left" else slice(size) for size in array.shape[1:])
            padded[(slice(len(array)), *inner_slices)] = array
            padded_arrays[name] = padded
    return padded_arrays


class ShapeBuckets:
    """At most `MAX_BUCKETS` batch shapes, in ascending order of size."""

    def __init__(self, batch_shapes: Sequence[Shapes], sides: Mapping[str, PaddingSide]) -> None:
        """Choose buckets for `batch_shapes`, which are one epoch's. Only the arrays in `sides` can be padded."""
        self.sides = sides
        ordered = sorted(batch_shapes, key=lambda shapes: sum(map(math.prod, shapes.values())))
        self.minimum, self.maximum = _reduce_shapes(ordered, np.min), _reduce_shapes(ordered, np.max)
        self.buckets: list[Shapes] = []
        for index in range(1, INITIAL_BUCKETS + 1):
            quantile = ordered[: math.ceil(index * len(ordered) / INITIAL_BUCKETS)]
            bucket = self._round_up(_reduce_shapes(quantile, np.max), HEADROOM if index == INITIAL_BUCKETS else 1)
            if bucket not in self.buckets:
                self.buckets.append(bucket)

    def find_bucket(self, shapes: Shapes) -> int | None:
        """Return the index of the first bucket that fits `shapes`, adding one if necessary, or None at the limit."""
        for index, bucket in enumerate(self.buckets):
            if bucket.keys() == shapes.keys() and all(self._fits(name, shapes[name], bucket[name]) for name in shapes):
                return index
        if len(self.buckets) == MAX_BUCKETS or shapes.keys() != self.maximum.keys():
            return None
        self.maximum = _reduce_shapes([self.maximum, shapes], np.max)
        largest = self._round_up(self.maximum, HEADROOM)
        self.buckets.append({name: largest[name] if name in self.sides else shapes[name] for name in shapes})
        return len(self.buckets) - 1

    def _fits(self, name: str, shape: tuple[int, ...], bucket_shape: tuple[int, ...]) -> bool:
        return all(map(int.__le__, shape, bucket_shape)) if name in self.sides else shape == bucket_shape

    def _round_up(self, shapes: Shapes, headroom: float) -> Shapes:
        """Return `shapes` with each variable dimension aligned.

        No length exceeds the longest that occurred, because a network may have no position embedding beyond it.
        """

        def round_size(name: str, axis: int) -> int:
            size, smallest, largest = shapes[name][axis], self.minimum[name][axis], self.maximum[name][axis]
            if name not in self.sides or smallest == largest:
                return size
            if axis == 0:
                return math.ceil(size * headroom / ALIGNMENT) * ALIGNMENT
            return largest if largest <= SHORT_DIMENSION else min(math.ceil(size / ALIGNMENT) * ALIGNMENT, largest)

        return {name: tuple(round_size(name, axis) for axis in range(len(shape))) for name, shape in shapes.items()}


def _reduce_shapes(batch_shapes: Sequence[Shapes], reduce: Callable[..., np.ndarray]) -> Shapes:
    """Return the result of `reduce`, `np.min` or `np.max`, over `batch_shapes` for each dimension of each array."""
    return {
        name: tuple(reduce([shapes[name] for shapes in batch_shapes if name in shapes], axis=0).tolist())
        for name in batch_shapes[0]
    }
