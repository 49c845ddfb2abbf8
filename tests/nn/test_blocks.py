import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from bench.nn.batching import DeduplicatedColumn, Ragged, make_batch, shuffle_batches
from bench.nn.decoding import DecoderState
from bench.nn.functions import compute_cross_entropy, lookup
from bench.nn.recurrent import Float32GRUCell, Recurrent
from bench.nn.search import decode_greedy
from bench.nn.transformer import Memory, Transformer
from bench.testing.fixtures import assert_explicit_device

RAGGED_ROWS = st.lists(st.lists(st.integers(0, 9), max_size=5), min_size=1, max_size=9)


@given(RAGGED_ROWS, st.booleans())
def test_ragged_indexing_returns_padded_rows(rows, pad_left):
    batch = Ragged(rows, pad_left)[np.arange(len(rows))[::-1]]
    for actual, row in zip(batch.tolist(), rows[::-1], strict=True):
        padding = [-1] * (max(1, *map(len, rows)) - len(row))
        assert actual == (padding + row if pad_left else row + padding)


@given(RAGGED_ROWS)
def test_deduplicated_column_reconstructs_rows_from_unique_items(rows):
    column = DeduplicatedColumn(rows, lambda items: np.array(items, dtype=np.float32)[:, None] + 1, placeholder=0)
    batch = make_batch({"x": column}, np.arange(len(rows)), "cpu")
    assert len(batch["x"].unique()) == len(batch["x"])
    gathered_rows = lookup(batch["x"], batch["x_index"])[..., 0].tolist()
    assert [[value - 1 for value in row if value] for row in gathered_rows] == rows


@given(RAGGED_ROWS, st.integers(1, 4))
def test_shuffle_batches_includes_each_example_once(rows, batch_size):
    batches = shuffle_batches({"x": Ragged(rows)}, batch_size, ["x"], np.random.default_rng(0))
    assert sorted(np.concatenate(batches)) == list(range(len(rows)))


def test_cross_entropy_ignores_masked_labels():
    scores, labels = torch.tensor([[0.0, 0, 5], [1, 2, 3]]), torch.tensor([[0, 2], [-1, -1]])
    allowed_mask = torch.tensor([[True, True, False]] * 2)
    assert compute_cross_entropy(scores, labels, allowed_mask).item() == pytest.approx(np.log(2))
    assert compute_cross_entropy(scores[1:], labels[1:]).item() == 0


def test_recurrent_encoder_matches_bidirectional_gru():
    encoder, reference_gru = Recurrent(3, 4, bidirectional=True), nn.GRU(3, 4, batch_first=True, bidirectional=True)
    reverse_weights = {f"{name}_reverse": value for name, value in encoder.backward_gru.state_dict().items()}
    reference_gru.load_state_dict(encoder.forward_gru.state_dict() | reverse_weights)
    inputs = torch.randn(1, 6, 3)
    states, final_state = encoder(inputs, torch.arange(6)[None] < 4)
    expected_states, expected_final_state = reference_gru(inputs[:, :4])
    torch.testing.assert_close(states[:, :4], expected_states)
    torch.testing.assert_close(final_state, expected_final_state.reshape(1, 8))


def test_gru_cell_uses_float32_under_autocast():
    cell, inputs, state = Float32GRUCell(3, 4), torch.randn(2, 3).bfloat16(), torch.randn(2, 4).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        actual = cell(inputs, state)
    torch.testing.assert_close(actual, nn.GRUCell.forward(cell, inputs.float(), state.float()))


def test_incremental_decoding_without_padding_matches_full_pass():
    """Equality requires a correct padding mask, causal mask and key-value cache."""
    decoder, inputs = Transformer(8, 2, 2, 0.0, memory_count=1, causal=True), torch.randn(2, 5, 8)
    memory = Memory(torch.randn(2, 4, 8), torch.tensor([[True, True, False, False], [False] * 4]))
    expected = decoder(inputs, memories=[memory])
    truncated_memory, cache = Memory(memory.states[:, :2], memory.mask[:, :2]), {}
    outputs = [decoder(chunk, memories=[truncated_memory], cache=cache) for chunk in inputs.split([2, 2, 1], 1)]
    torch.testing.assert_close(torch.cat(outputs, 1), expected)


class StubDecoderState(DecoderState):
    """A decoder state and vocabulary. Its best unsuppressed token is `end` at steps 1 and 7, and otherwise token 3."""

    start, end, suppressed_token_ids = 0, 1, (0, 2)
    step = 0

    def consume_tokens(self, tokens):
        self.step += 1
        return tokens

    def compute_logits(self, states):
        return torch.tensor([[[9.0, 8 if self.step in (1, 7) else 0, 7, 6, 5, 4]]])


@pytest.mark.parametrize(("ngram_size", "expected"), [(0, [3] * 6), (3, [3, 3, 3, 4, 3, 3]), (2, [3, 3, 4, 3, 5, 3])])
def test_decode_greedy_blocks_empty_output_and_repeated_ngrams(ngram_size, expected):
    start_ids = torch.zeros(1, dtype=torch.long)
    assert decode_greedy(StubDecoderState(), start_ids, StubDecoderState, 20, ngram_size) == [expected]


def test_assert_explicit_device_rejects_tensor_on_default_device():
    states = torch.ones(3)
    with assert_explicit_device():
        torch.arange(3, device=states.device)
        with pytest.raises(AssertionError, match="arange"):
            torch.arange(3)
