"""Batching. A split is encoded once into columns, and a batch is built by array indexing, with no per-example loop.

All id sequences are padded with -1, so `ids >= 0` is their mask.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Generic, Literal, TypeVar

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

PAD = -1
PaddingSide = Literal["left", "right"]
Arrays = dict[str, np.ndarray]
"""A batch on the host."""
Item = TypeVar("Item", bound=Hashable)


class Ragged:
    """A column with a variable-length sequence of ids for each example.

    In a batch it is an int64 tensor of shape [batch, max_length], padded with -1, where `max_length` is at least 1.

    Args:
        rows: The ids of each example.
        pad_left: Whether to pad on the left instead of on the right.
    """

    def __init__(self, rows: Iterable[Sequence[int]], pad_left: bool = False) -> None:
        rows = list(rows)
        self.pad_left = pad_left
        self.padding_side: PaddingSide = "left" if pad_left else "right"
        self.lengths = np.fromiter(map(len, rows), dtype=np.int64, count=len(rows))
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.values = np.fromiter(chain(chain.from_iterable(rows), [PAD]), dtype=np.int32)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Return the padded ids at the row indices `rows`, [len(rows), max_length]."""
        lengths = self.lengths[rows, None]
        max_length = lengths.max(initial=1)
        offsets = np.arange(max_length) - (max_length - lengths if self.pad_left else 0)
        indices = np.where((offsets >= 0) & (offsets < lengths), self.starts[rows, None] + offsets, -1)
        return self.values[indices].astype(np.int64)

    def to_padded_tensor(self) -> Tensor:
        """Return all rows as one tensor, [rows, max_length], such as a lookup table that a network buffers."""
        return torch.from_numpy(self[np.arange(len(self))])


class DeduplicatedColumn(Generic[Item]):
    """A column with a list of items for each example, where items repeat, such as utterances or persona sentences.

    `encode` is called once, to convert the unique items to a column. For a column named `x`, a batch contains `x`,
    the rows of the unique items that the batch uses, and `x_index`, each example's indices into those rows. A network
    can therefore process each item once, and gather the results with `bench.nn.functions.lookup`.
    """

    def __init__(self, rows: Iterable[Iterable[Item]], encode: Callable[[list[Item]], Any], placeholder: Item) -> None:
        """`placeholder` is any item that `encode` accepts. It is the only row of a batch that has no items."""
        item_indices = {placeholder: 0}
        self.index = Ragged([item_indices.setdefault(item, len(item_indices)) for item in row] for row in rows)
        self.table = encode(list(item_indices))
        is_array = isinstance(self.table, np.ndarray)
        self.padding_side = "right" if is_array or getattr(self.table, "padding_side", None) == "right" else None

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the encoded unique items of `rows`, and `_index` [len(rows), max_items], keyed by name suffix."""
        index = self.index[rows]
        table_rows = np.unique(index[index >= 0]) if index.max() >= 0 else np.zeros(1, dtype=np.int64)
        return _select_rows("", self.table, table_rows) | {
            "_index": np.where(index >= 0, np.searchsorted(table_rows, index), PAD)
        }


Columns = Mapping[str, Any]
"""Columns by name, each with one row per example.

A column is a `Ragged`, a `DeduplicatedColumn`, an array, a sparse matrix, or any other object that supports `len` and
indexing by an array of row indices. If indexing returns a dict, its keys are appended to the column's name.

On a GPU, training batches are padded further, to a few shapes. That applies to each column with a `padding_side` of
`left` or `right`: any dimension of its arrays may be extended, with -1 if they hold integers and otherwise with 0.
"""
Batch = dict[str, Tensor]


def count_rows(columns: Columns) -> int:
    column = next(iter(columns.values()))
    return column.shape[0] if sparse.issparse(column) else len(column)


def select_arrays(columns: Columns, rows: np.ndarray) -> Arrays:
    """Return the rows of `columns` at the indices `rows`, keyed by column name and suffix."""
    return {key: array for name, column in columns.items() for key, array in _select_rows(name, column, rows).items()}


def get_padding_sides(columns: Columns, rows: np.ndarray) -> dict[str, PaddingSide]:
    """Return the `padding_side` of each array of `select_arrays(columns, rows)` whose column has one."""
    return {
        key: side
        for name, column in columns.items()
        if (side := getattr(column, "padding_side", None))
        for key in _select_rows(name, column, rows)
    }


def make_batch(columns: Columns, rows: np.ndarray, device: str) -> Batch:
    """Return the rows of `columns` at the indices `rows`, as tensors on `device`."""
    return to_batch(select_arrays(columns, rows), device)


def to_batch(arrays: Arrays, device: str) -> Batch:
    batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if device.startswith("cuda"):
        # A copy from pinned memory is asynchronous, so the host does not synchronize with the GPU.
        return {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in batch.items()}
    return {name: tensor.to(device) for name, tensor in batch.items()}


def iter_batches(columns: Columns, batch_size: int, device: str) -> Iterator[Batch]:
    """Iterate over `columns` in row order, in batches of at most `batch_size` rows on `device`."""
    rows = np.arange(count_rows(columns))
    return (make_batch(columns, rows[start : start + batch_size], device) for start in range(0, len(rows), batch_size))


def shuffle_batches(
    columns: Columns, batch_size: int, by_length: Sequence[str], rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the row indices of each batch of one epoch, in random order.

    Rows are bucketed by their total length in the `Ragged` columns that `by_length` names.
    """
    order = rng.permutation(count_rows(columns))
    if lengths := [columns[name].lengths for name in by_length if name in columns]:
        # Sorting within pools of 16 batches removes most of the padding, and batches still differ between epochs.
        order = order[np.lexsort((np.sum(lengths, axis=0)[order], np.arange(len(order)) // (16 * batch_size)))]
    batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    return [batches[index] for index in rng.permutation(len(batches))]


def _select_rows(name: str, column: Any, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return `column[rows]` as dense arrays, keyed by `name` plus any suffix that the column defines."""
    selection = column[rows]
    if isinstance(selection, dict):
        return {name + suffix: array for suffix, array in selection.items()}
    return {name: selection.toarray() if sparse.issparse(selection) else selection}
