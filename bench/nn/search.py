"""Greedy search. On a GPU, its steps are replays of a CUDA graph."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bench.nn.cuda.capture import CaptureError, are_graphs_enabled, capture_graph, warm_up
from bench.nn.decoding import DecoderState, drop_finished_rows
from bench.nn.functions import MASKED_LOGIT, compute_argmax
from bench.nn.vocabulary import Vocabulary

STEPS_PER_SYNCHRONIZATION = 4
"""The number of graph replays between two tests of whether every reply has ended."""
logger = logging.getLogger(__name__)


class GreedySearch:
    """The state of a greedy search. A step updates its tensors in place, and does not wait for the device."""

    def __init__(
        self,
        decoder_state: DecoderState,
        start_tokens: Tensor,
        vocabulary: Vocabulary,
        max_length: int,
        ngram_size: int,
    ) -> None:
        self.decoder_state, self.end_id, self.ngram_size = decoder_state, vocabulary.end, ngram_size
        self.tokens = start_tokens.new_full((len(start_tokens), 1 + max_length), vocabulary.end)
        """The start token and the reply so far, [batch, 1 + max_length], followed by end tokens."""
        self.tokens[:, 0] = start_tokens
        self.length = start_tokens.new_zeros(1)
        self.is_finished = torch.zeros_like(start_tokens, dtype=torch.bool)
        self.suppressed_ids = start_tokens.new_tensor(list(vocabulary.suppressed_token_ids))

    def run_step(self) -> Tensor:
        """Append the best token to each reply, and return its logit, [batch, 1]."""
        states = self.decoder_state.consume_tokens(self.tokens.index_select(1, self.length))
        logits = self.decoder_state.compute_logits(states)[:, 0].float().index_fill_(1, self.suppressed_ids, -torch.inf)
        logits[:, self.end_id].masked_fill_(self.length == 0, -torch.inf)
        if 0 < self.ngram_size < self.tokens.shape[1]:
            ngrams = self.tokens[:, 1:].unfold(1, self.ngram_size, 1)
            prefix_indices = self.length + torch.arange(2 - self.ngram_size, 1, device=logits.device)
            prefixes = self.tokens.index_select(1, prefix_indices.clamp(min=0)).unsqueeze(1)
            is_complete = torch.arange(ngrams.shape[1], device=logits.device) + self.ngram_size <= self.length
            would_repeat = (ngrams[..., :-1] == prefixes).all(-1) & is_complete
            logits.scatter_add_(1, ngrams[..., -1], would_repeat * MASKED_LOGIT)
        best_tokens = compute_argmax(logits).unsqueeze(1)
        next_tokens = best_tokens.masked_fill(self.is_finished.unsqueeze(1), self.end_id)
        self.length += 1
        self.tokens.index_copy_(1, self.length, next_tokens)
        self.is_finished |= next_tokens[:, 0] == self.end_id
        return logits.gather(1, best_tokens)


def decode_greedy(
    decoder_state: DecoderState,
    start_tokens: Tensor,
    vocabulary: Vocabulary,
    max_length: int,
    no_repeat_ngram_size: int,
) -> list[list[int]]:
    """Decode by greedy search from `start_tokens` [batch], and return each reply without its start and end tokens.

    A reply has 1 to `max_length` tokens. No n-gram of `no_repeat_ngram_size` tokens occurs twice; 0 disables that.
    """
    search = GreedySearch(decoder_state, start_tokens, vocabulary, max_length, no_repeat_ngram_size)
    search.run_step()
    step_count = max_length - 1
    if (
        start_tokens.is_cuda
        and step_count
        and are_graphs_enabled()
        and (tensors := decoder_state.make_static(step_count))
    ):
        tokens = _complete_static_search(search, step_count, _build_step_function(search, tensors))
    else:
        tokens = _complete_dynamic_search(search, step_count)
    return [[token for token in reply if token != vocabulary.end] for reply in tokens[:, 1:].tolist()]


def _complete_dynamic_search(search: GreedySearch, step_count: int) -> Tensor:
    """Run up to `step_count` steps, dropping finished rows, and return the tokens of all rows."""
    tokens, rows = search.tokens.clone(), torch.arange(len(search.tokens), device=search.tokens.device)
    for _ in range(step_count):
        if search.is_finished.all():
            break
        active = drop_finished_rows(search.decoder_state, ~search.is_finished)
        search.tokens, search.is_finished, rows = search.tokens[active], search.is_finished[active], rows[active]
        search.run_step()
        tokens[rows] = search.tokens
    return tokens


def _complete_static_search(search: GreedySearch, step_count: int, run_step: Callable[[], object]) -> Tensor:
    """Call `run_step` up to `step_count` times, and return the tokens of all rows."""
    for step in range(step_count):
        if step % STEPS_PER_SYNCHRONIZATION == 0 and search.is_finished.all():
            break
        run_step()
    return search.tokens


def _build_step_function(search: GreedySearch, decoder_tensors: list[Tensor]) -> Callable[[], object]:
    """Return the replay of a verified graph of `search.run_step`, or that method if it cannot be captured.

    Each batch has its own graph, since capturing one step costs less than padding and copying the encoder's states.
    """
    tensors = [search.tokens, search.length, search.is_finished, *decoder_tensors]
    saved_tensors = [tensor.clone() for tensor in tensors]

    def restore_state() -> None:
        for tensor, saved_tensor in zip(tensors, saved_tensors, strict=True):
            tensor.copy_(saved_tensor)

    try:
        expected = warm_up(search.run_step, [search.decoder_state])
        restore_state()
        graph, actual = capture_graph(search.run_step, _get_graph_pool(torch.cuda.current_device())[0])
        graph.replay()
        if not torch.allclose(actual, expected, rtol=1e-3, atol=1e-3):
            raise CaptureError("the first replay and an eager step differ in their logits")
        return graph.replay
    except CaptureError as error:
        _log_eager_decoding(str(error))
        return search.run_step
    finally:
        restore_state()


@cache
def _get_graph_pool(device_index: int) -> tuple[Any, torch.cuda.CUDAGraph]:
    """Return the memory pool of all decoding graphs on a device, and a graph that keeps the pool alive between them."""
    pool = torch.cuda.graph_pool_handle()
    return pool, capture_graph(lambda: torch.zeros(1, device=device_index), pool)[0]


@cache
def _log_eager_decoding(reason: str) -> None:
    """Log each `reason` once."""
    logger.warning("Decoding does not use CUDA graphs: %s.", reason)
