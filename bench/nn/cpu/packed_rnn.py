"""GRU and LSTM recurrences over packed sequences on a CPU, with explicit backward passes.

torch's layers also process the padding, and its GRU records about 12 autograd operations per step. Here the rows are
sorted by decreasing length and stored in time-major order, and `batch_sizes` is the number of rows at each step. The
caller computes the input projections of the gates. The recurrent weights' gradient is one product over all steps.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _get_step_slices(batch_sizes: Sequence[int]) -> list[tuple[int, slice]]:
    """Return each step's batch size and its slice of the packed tokens."""
    return [(size, slice(end - size, end)) for size, end in zip(batch_sizes, accumulate(batch_sizes), strict=True)]


def _to_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()


def _split_gates(gates: np.ndarray, gate_count: int) -> np.ndarray:
    """Return a view of `gates` [rows, gate_count * width] with the shape [gate_count, rows, width]."""
    return gates.reshape(len(gates), gate_count, gates.shape[1] // gate_count).swapaxes(0, 1)


def _apply_sigmoid(values: np.ndarray) -> None:
    """Apply the sigmoid to `values` in place, using tanh, which in NumPy is faster than exp and cannot overflow."""
    values *= 0.5
    np.tanh(values, out=values)
    values *= 0.5
    values += 0.5


class PackedGRUFunction(torch.autograd.Function):
    """The recurrence of one GRU layer over packed sequences, from a zero initial state."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, batch_sizes: Sequence[int]) -> Tensor:
        """Return the state after each token, [tokens, width], from the projected `inputs` [tokens, 3 * width]."""
        width, projections = weight.shape[1], _split_gates(_to_array(inputs), 3)
        gate_weights = np.ascontiguousarray(_to_array(weight).reshape(3, width, width).swapaxes(1, 2))
        gate_biases = _to_array(bias).reshape(3, 1, width)
        gates = np.empty(projections.shape, projections.dtype)
        previous_states, candidates, next_states = (np.empty_like(gates[0]) for _ in range(3))
        state = np.zeros((max(batch_sizes, default=0), width), projections.dtype)
        for size, step in _get_step_slices(batch_sizes):
            previous_states[step] = state = state[:size]
            step_gates = np.matmul(state, gate_weights, out=gates[:, step])
            step_gates += gate_biases
            step_gates[:2] += projections[:2, step]
            _apply_sigmoid(step_gates[:2])
            candidate = np.tanh(step_gates[0] * step_gates[2] + projections[2, step], out=candidates[step])
            state = np.add(candidate, step_gates[1] * (state - candidate), out=next_states[step])
        ctx.save_for_backward(weight)
        ctx.intermediates = batch_sizes, gates, previous_states, candidates
        return torch.from_numpy(next_states)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        """Return the gradients of `inputs`, `weight` and `bias`, each with the shape of that input."""
        batch_sizes, (reset, update, hidden_projection), previous_states, candidates = ctx.intermediates
        weight, grad_states = _to_array(ctx.saved_tensors[0]), _to_array(grad_output)
        # Each gate's gradient is the state's gradient times a factor. The factors are computed for all steps at once.
        grad_candidates = (1 - update) * (1 - candidates * candidates)
        grad_gates = np.empty((len(previous_states), 3, previous_states.shape[1]), previous_states.dtype)
        np.multiply(grad_candidates, reset, out=grad_gates[:, 2])
        np.multiply(grad_gates[:, 2], hidden_projection * (1 - reset), out=grad_gates[:, 0])
        np.multiply(previous_states - candidates, update * (1 - update), out=grad_gates[:, 1])
        flat_grad_gates = grad_gates.reshape(len(grad_gates), len(weight))
        grad_recurrent = np.zeros_like(previous_states[: max(batch_sizes, default=0)])
        for size, step in reversed(_get_step_slices(batch_sizes)):
            grad_state = grad_recurrent[:size] + grad_states[step]
            grad_gates[step] *= grad_state[:, None]
            grad_candidates[step] *= grad_state
            np.add(grad_state * update[step], flat_grad_gates[step] @ weight, out=grad_recurrent[:size])
        grad_projections = torch.from_numpy(flat_grad_gates)
        grad_weight, grad_bias = grad_projections.T @ torch.from_numpy(previous_states), grad_projections.sum(0)
        grad_gates[:, 2] = grad_candidates
        return grad_projections, grad_weight, grad_bias, None


class PackedLSTMFunction(torch.autograd.Function):
    """The recurrence of one LSTM layer over packed sequences.

    The input projections, including both biases, are `table[index]`, so a repeated token is projected only once.
    """

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, index: Tensor, weight: Tensor, hidden: Tensor, cell: Tensor, batch_sizes: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Return the final hidden and cell states, each [batch, width], from the initial `hidden` and `cell`."""
        gates, transposed_weight = _to_array(table).take(_to_array(index), 0), np.ascontiguousarray(_to_array(weight).T)
        hidden_states, cells = _to_array(hidden).copy(), _to_array(cell).copy()
        previous_hidden, retained_cells, cell_tanh = (
            np.empty((len(gates), weight.shape[1]), gates.dtype) for _ in range(3)
        )
        # σ(x) = tanh(x / 2) / 2 + 1 / 2, so one tanh call computes all four gates.
        scale = np.repeat(np.array([0.5, 0.5, 1, 0.5], gates.dtype), weight.shape[1])
        shift = 1 - scale
        for size, step in _get_step_slices(batch_sizes):
            previous_hidden[step], step_gates = hidden_states[:size], gates[step]
            step_gates += hidden_states[:size] @ transposed_weight
            step_gates *= scale
            np.tanh(step_gates, out=step_gates)
            step_gates *= scale
            step_gates += shift
            input_gate, forget_gate, candidate, output_gate = _split_gates(step_gates, 4)
            np.add(
                np.multiply(forget_gate, cells[:size], out=retained_cells[step]),
                input_gate * candidate,
                out=cells[:size],
            )
            np.multiply(output_gate, np.tanh(cells[:size], out=cell_tanh[step]), out=hidden_states[:size])
        ctx.save_for_backward(index, weight)
        ctx.intermediates = batch_sizes, len(table), gates, previous_hidden, retained_cells, cell_tanh
        ctx.matmul_dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
        return torch.from_numpy(hidden_states), torch.from_numpy(cells)

    @staticmethod
    def backward(ctx: Any, grad_final_hidden: Tensor, grad_final_cell: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `table`, `weight`, `hidden` and `cell`, and None for `index` and `batch_sizes`."""
        index, weight = ctx.saved_tensors
        batch_sizes, table_size, gates, previous_hidden, retained_cells, cell_tanh = ctx.intermediates
        grad_hidden, grad_cells = _to_array(grad_final_hidden).copy(), _to_array(grad_final_cell).copy()
        weight_array, grad_gates = _to_array(weight), np.empty_like(gates)
        for size, step in reversed(_get_step_slices(batch_sizes)):
            input_gate, forget_gate, candidate, output_gate = np.ascontiguousarray(_split_gates(gates[step], 4))
            grad_input_gate, grad_forget_gate, grad_candidate, grad_output_gate = _split_gates(grad_gates[step], 4)
            grad_cell_tanh, grad_cell = grad_hidden[:size] * output_gate, grad_cells[:size]
            np.multiply(grad_cell_tanh * cell_tanh[step], 1 - output_gate, out=grad_output_gate)
            grad_cell += grad_cell_tanh * (1 - cell_tanh[step] * cell_tanh[step])
            gated_grad_cell = grad_cell * input_gate
            np.multiply(gated_grad_cell * candidate, 1 - input_gate, out=grad_input_gate)
            np.multiply(gated_grad_cell, 1 - candidate * candidate, out=grad_candidate)
            np.multiply(grad_cell * retained_cells[step], 1 - forget_gate, out=grad_forget_gate)
            grad_cell *= forget_gate
            np.matmul(grad_gates[step], weight_array, out=grad_hidden[:size])
        grad_projections = torch.from_numpy(grad_gates)
        grad_table = grad_projections.new_zeros(table_size, grad_projections.shape[1]).index_add_(
            0, index, grad_projections
        )
        grad_weight = grad_projections.to(ctx.matmul_dtype).T @ torch.from_numpy(previous_hidden).to(ctx.matmul_dtype)
        return (
            grad_table,
            None,
            grad_weight.to(weight.dtype),
            torch.from_numpy(grad_hidden),
            torch.from_numpy(grad_cells),
            None,
        )
