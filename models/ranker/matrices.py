"""Row-wise operations and ridge regression on sparse and dense matrices."""

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

MAX_CHUNK_ELEMENTS = 2**20
"""Dense computations over all topics are split into chunks of about this number of elements."""


def split_into_chunks(row_count: int, column_count: int) -> list[slice]:
    """Return slices that partition `row_count` rows into chunks of about `MAX_CHUNK_ELEMENTS` elements."""
    chunk_size = max(1, MAX_CHUNK_ELEMENTS // column_count)
    return [slice(start, start + chunk_size) for start in range(0, row_count, chunk_size)]


def scale_rows(matrix: sparse.sparray, factors: np.ndarray) -> sparse.csr_array:
    """Return `matrix` with each row multiplied by its element of `factors`, which has shape `[rows]`."""
    return sparse.csr_array(sparse.diags_array(factors.astype(np.float32)) @ matrix)


def normalize_rows(matrix: sparse.sparray, smoothing: float = 1e-9) -> sparse.csr_array:
    """Return `matrix` with each row divided by its sum plus `smoothing`, which shrinks rows with low counts."""
    return scale_rows(matrix, 1 / (matrix.sum(1) + smoothing))


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` scaled to unit L2 norm along the last axis. Zero vectors remain zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-9)


def find_top_columns(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the column indices of each row's highest `scores`, highest first: `[rows, min(count, columns)]`."""
    count = min(count, scores.shape[1])
    columns = np.argpartition(-scores, count - 1, axis=1)[:, :count]
    return np.take_along_axis(columns, np.argsort(-np.take_along_axis(scores, columns, 1), axis=1, kind="stable"), 1)


def compute_positive_pmi(joint_counts: sparse.csr_array, prior: np.ndarray) -> sparse.csr_array:
    """Return the smoothed positive pointwise mutual information, with the shape of `joint_counts`.

    An entry is `log((count + 1) / (expected_count + 1))` if that is positive, where `expected_count` is the row's sum
    times the column's `prior`.
    """
    entries = joint_counts.tocoo()
    pmi = np.log((entries.data + 1) / (joint_counts.sum(1)[entries.row] * prior[entries.col] + 1))
    mask = pmi > 0
    return sparse.csr_array((pmi[mask], (entries.row[mask], entries.col[mask])), shape=joint_counts.shape)


def fit_ridge(inputs: np.ndarray, targets: np.ndarray, penalty: float) -> np.ndarray:
    """Return the ridge regression weights, `[features, outputs]`, that predict centered `targets` from `inputs`."""
    return np.linalg.solve(inputs.T @ inputs + penalty * np.eye(inputs.shape[1]), inputs.T @ _center_columns(targets))


def fit_sparse_ridge(inputs: sparse.csr_array, targets: np.ndarray, penalty: float) -> np.ndarray:
    """Return the weights of `fit_ridge`, `[features, outputs]`, approximated by up to 12 conjugate gradient steps."""
    right_side = (inputs.T @ _center_columns(targets)).astype(np.float32)
    transposed_inputs = inputs.T.tocsr()

    def apply_normal_matrix(weights: np.ndarray) -> np.ndarray:
        """Return `(inputs.T @ inputs + penalty * I) @ weights`, with the weights and the result flattened."""
        predictions = _multiply_sparse(inputs, weights.reshape(right_side.shape))
        return _multiply_sparse(transposed_inputs, predictions).ravel() + penalty * weights

    operator = LinearOperator((right_side.size, right_side.size), apply_normal_matrix, dtype=np.float32)
    return cg(operator, right_side.ravel(), maxiter=12)[0].reshape(right_side.shape)


def _multiply_sparse(matrix: sparse.csr_array, dense: np.ndarray) -> np.ndarray:
    """Return `matrix @ dense`, for float32 operands. torch's kernel is 2.5 times as fast as SciPy's."""
    indices, offsets, weights, table = map(torch.from_numpy, (matrix.indices, matrix.indptr[:-1], matrix.data, dense))
    return torch.nn.functional.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights).numpy()


def _center_columns(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` minus its column means. `matrix` may have no rows."""
    return matrix - matrix.sum(0) / max(len(matrix), 1)
