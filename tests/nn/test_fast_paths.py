"""Tests that each CPU fast path matches the values and gradients of its reference implementation."""

import pickle
from unittest.mock import patch

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.nn import functional

from bench.models.kernel import SIGMA, KernelNetwork
from bench.nn.cpu.aten_overrides import override_cpu_kernels
from bench.nn.decoding import (
    StandardDecoderState,
    TransformerDecoderState,
    compute_sequence_losses,
    compute_token_losses,
)
from bench.nn.output_layer import OutputLayer
from bench.nn.precision import MIN_BFLOAT16_WIDTH, resolve_precision
from bench.nn.pretrained.token_cache import TokenCache
from bench.nn.recurrent import Recurrent
from bench.nn.search import decode_greedy
from bench.nn.transformer import Memory, TokenEmbedding, Transformer

DECODER_BATCH_SIZE = 24


@pytest.fixture(autouse=True)
def seeded_single_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(thread_count)


def compute_gradients(output, inputs):
    """Return the gradients of `output` with respect to `inputs`, for a seeded random output gradient."""
    output_gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad(output, inputs, output_gradient)


def assert_values_and_gradients_match(actual, expected, inputs):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(
        compute_gradients(actual, inputs), compute_gradients(expected, inputs), rtol=1e-4, atol=1e-4
    )


def test_openblas_products_match_torch(monkeypatch):
    monkeypatch.setattr("bench.nn.cpu.aten_overrides.is_openblas_faster", lambda: True)
    layer, inputs = nn.Linear(256, 300), torch.randn(400, 256, requires_grad=True)

    def run_operators():
        outputs = layer(inputs)[:, ::2] @ layer.weight[::2]
        return outputs, compute_gradients(outputs, [inputs, layer.weight, layer.bias]), layer(inputs[:2])

    expected = run_operators()
    with override_cpu_kernels(), patch("numpy.matmul", wraps=np.matmul) as matmul:
        torch.testing.assert_close(run_operators(), expected, rtol=1e-4, atol=1e-4)
    assert matmul.call_count == 6


def test_denormal_numbers_are_flushed_only_within_outermost_block():
    with override_cpu_kernels():
        with override_cpu_kernels():
            pass
        assert (torch.tensor(1e-30) * 1e-10).item() == 0
    assert (torch.tensor(1e-30) * 1e-10).item() > 0


@pytest.mark.parametrize("lengths", [[2, 5, 0, 5, 1], [0, 0]])
def test_packed_gru_matches_padded_gru(lengths):
    network, mask = Recurrent(3, 4, layers=2, bidirectional=True), torch.arange(6) < torch.tensor(lengths)[:, None]
    inputs = torch.randn(len(lengths), 6, 3, requires_grad=True)
    actual, expected = (
        torch.cat([states * mask.unsqueeze(-1), final_state.unsqueeze(1)], 1)
        for states, final_state in (network(inputs, mask), network._run_padded(inputs, mask))
    )
    assert_values_and_gradients_match(actual, expected, [inputs, *network.parameters()])


@pytest.mark.parametrize("has_bias", [False, True])
def test_output_layer_losses_match_cross_entropy(has_bias):
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(3, 5, 4), (6, 4), (6,)][: 2 + has_bias]]
    layer, targets = OutputLayer(*inputs), torch.randint(-1, 6, (3, 5))
    expected = functional.cross_entropy(layer.compute_logits().mT, targets, ignore_index=-1, reduction="none")
    assert_values_and_gradients_match(layer.compute_losses(targets), expected, inputs)


def test_weighted_kernels_match_formula():
    network, cosines = KernelNetwork(nn.Parameter(torch.ones(1, 1)), False), torch.rand(4, 9, requires_grad=True)
    kernels = ((cosines.unsqueeze(-1) - network.means) / SIGMA).square().neg().exp()
    weight = network.output.weight
    assert_values_and_gradients_match(network.compute_weighted_kernels(cosines), kernels @ weight[0], [cosines, weight])


class StubVocabulary:
    start, end, suppressed_token_ids = 0, 1, (0,)


def build_decoder_states():
    """Return two states of the same decoder: the first drops finished rows, and the second retains all rows."""
    embedding, decoder = TokenEmbedding(7, 8, 0.0), Transformer(8, 1, 2, 0.0, memory_count=1, causal=True)
    memories = [Memory(9 * torch.randn(DECODER_BATCH_SIZE, 3, 8), torch.rand(DECODER_BATCH_SIZE, 3) < 0.8)]
    return StandardDecoderState(embedding, decoder, memories), TransformerDecoderState(embedding, decoder, memories)


@torch.no_grad()
def test_dropping_finished_rows_preserves_replies():
    pruned_state, reference_state = build_decoder_states()
    actual, expected = (
        decode_greedy(state, torch.zeros(DECODER_BATCH_SIZE, dtype=torch.long), StubVocabulary, 30, 2)
        for state in (pruned_state, reference_state)
    )
    assert actual == expected
    assert len(pruned_state.memories[0].mask) < DECODER_BATCH_SIZE


@torch.no_grad()
def test_dropping_finished_rows_preserves_losses():
    pruned_state, reference_state = build_decoder_states()
    replies, lengths = torch.randint(7, (DECODER_BATCH_SIZE, 40)), torch.randint(2, 41, (DECODER_BATCH_SIZE, 1))
    replies = replies.masked_fill(torch.arange(40) >= lengths, -1)
    expected = compute_token_losses(reference_state, replies).sum(1)
    torch.testing.assert_close(compute_sequence_losses(pruned_state, replies), expected)
    assert len(pruned_state.memories[0].mask) < DECODER_BATCH_SIZE


@pytest.mark.parametrize("supports_bfloat16", [False, True])
def test_auto_precision_on_cpu_selects_bfloat16_only_for_wide_networks(supports_bfloat16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: supports_bfloat16)
    wide_network = nn.Linear(MIN_BFLOAT16_WIDTH, MIN_BFLOAT16_WIDTH)
    narrow_network = nn.Embedding(4 * MIN_BFLOAT16_WIDTH, 128)
    assert resolve_precision("auto", "cpu", wide_network) == ("bfloat16" if supports_bfloat16 else "float32")
    assert resolve_precision("auto", "cpu", narrow_network) == "float32"
    assert resolve_precision("float32", "cpu", wide_network) == "float32"
    assert resolve_precision("bfloat16", "cpu", narrow_network) == "bfloat16"


@pytest.fixture
def token_cache():
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return TokenCache(tokenizer)


def test_token_cache_returns_copies(token_cache):
    token_cache.encode_texts(["b a"])[0].clear()
    assert token_cache.encode_texts(["b", "b a", "b"]) == [[1], [1, 0], [1]]


def test_token_cache_entries_are_not_pickled(token_cache):
    token_cache.encode_texts(["b", "b a"])
    assert not pickle.loads(pickle.dumps(token_cache)).ids_by_text
