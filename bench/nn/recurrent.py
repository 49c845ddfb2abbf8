"""Recurrent layers that always compute in float32: a padding-invariant GRU encoder and a GRU cell."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.nn.cpu.packed_rnn import PackedGRUFunction
from bench.nn.functions import gather_last_states
from bench.nn.precision import disable_autocast


class Recurrent(nn.Module):
    """A GRU encoder for right-padded sequences.

    On a GPU, packing would need the lengths on the host, so the backward direction instead runs on rows whose
    unpadded prefix is reversed.

    Args:
        inputs: The width of the input vectors.
        width: The width of the hidden state of each direction.
        layers: The number of stacked GRU layers.
        bidirectional: Whether to add a backward GRU, which doubles the output width.
    """

    def __init__(self, inputs: int, width: int, layers: int = 1, bidirectional: bool = False) -> None:
        super().__init__()
        self.forward_gru = nn.GRU(inputs, width, layers, batch_first=True)
        self.backward_gru = nn.GRU(inputs, width, layers, batch_first=True) if bidirectional else None

    def forward(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Encode a batch of sequences.

        Args:
            inputs: The input vectors, [batch, length, input_width].
            mask: Booleans, [batch, length], false at padding.

        Returns:
            The state at each position, [batch, length, directions * width], which is undefined at padding, and the
            final state, [batch, directions * width], which is zero for an empty row.
        """
        if inputs.is_cpu:
            with force_float32(inputs.device):
                return self._run_packed(inputs.float(), mask)
        return self._run_padded(inputs, mask)

    def _run_packed(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs of `forward`, computed on a CPU from packed sequences, which skip the padding."""
        lengths = mask.sum(1).numpy()
        order = np.argsort(-lengths, kind="stable")
        steps, ranks = np.nonzero(np.arange(mask.shape[1])[:, None] < lengths[order])
        rows, batch_sizes = order[ranks], np.bincount(steps).tolist()
        # Padding positions and the final state of an empty row index a zero vector appended to the packed states.
        last_indices = np.full(len(lengths), len(rows))
        last_indices[rows[steps == lengths[rows] - 1]] = np.flatnonzero(steps == lengths[rows] - 1)
        states, final_states = [], []
        for gru, positions in ((self.forward_gru, steps), (self.backward_gru, lengths[rows] - 1 - steps)):
            if gru is None:
                continue
            pack_indices, unpack_indices = rows * mask.shape[1] + positions, np.full(mask.numel(), len(rows))
            unpack_indices[pack_indices] = np.arange(len(rows))
            packed = inputs.flatten(0, 1).index_select(0, torch.from_numpy(pack_indices))
            for input_weight, recurrent_weight, input_bias, recurrent_bias in gru.all_weights:
                packed = PackedGRUFunction.apply(
                    functional.linear(packed, input_weight, input_bias), recurrent_weight, recurrent_bias, batch_sizes
                )
            packed = functional.pad(packed, (0, 0, 0, 1))
            states.append(packed.index_select(0, torch.from_numpy(unpack_indices)).unflatten(0, mask.shape))
            final_states.append(packed.index_select(0, torch.from_numpy(last_indices)))
        return torch.cat(states, -1), torch.cat(final_states, -1)

    def _run_padded(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs of `forward`, computed by `nn.GRU` from the padded `inputs`."""
        states = _run_gru(self.forward_gru, inputs)
        final_state = gather_last_states(states, mask)
        if self.backward_gru is None:
            return states, final_state
        steps = torch.arange(mask.shape[1], device=mask.device)
        reverse_indices = torch.where(mask, mask.sum(1, keepdim=True) - 1 - steps, steps).unsqueeze(-1)
        backward_states = _run_gru(self.backward_gru, inputs.take_along_dim(reverse_indices, 1))
        states = torch.cat([states, backward_states.take_along_dim(reverse_indices, 1)], -1)
        return states, torch.cat([final_state, gather_last_states(backward_states, mask)], -1)


class Float32GRUCell(nn.GRUCell):
    """A GRU cell that disables autocast, since bfloat16 is too imprecise for a state that is updated many times."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """Return the next hidden state in float32, [batch, width], from `input` and the previous state `hx`."""
        with disable_autocast(input.device):
            return super().forward(input.float(), None if hx is None else hx.float())


@contextmanager
def force_float32(device: torch.device) -> Iterator[None]:
    """Run recurrent layers on `device` in float32. Under autocast cuDNN uses float16, where small gradients underflow.

    Some cuDNN kernels also round to TF32. That is acceptable in training, but it would make a prediction depend on its
    batch, so TF32 is disabled whenever gradients are disabled.
    """
    tf32_context = (
        nullcontext() if torch.is_grad_enabled() else torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    )
    with disable_autocast(device), tf32_context:
        yield


def _run_gru(gru: nn.GRU, inputs: Tensor) -> Tensor:
    """Return the float32 state of `gru` at each position of `inputs`, [batch, length, width]."""
    with force_float32(inputs.device):
        return gru(inputs.float())[0]
