"""The topic sequence decoder, used for both preferences and for the policy."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.nn.functions import MASKED_LOGIT, compute_argmax
from bench.nn.key_value_cache import KeyValueCache
from bench.nn.output_layer import OutputLayer
from bench.nn.transformer import Memory, TokenEmbedding, Transformer

EPSILON = 1e-9
"""Added inside each logarithm, as in the released code. It is the only bound on the regulariser."""


class DecoderSources(NamedTuple):
    """The memory that a `TopicDecoder` attends to, and the output that copying each position produces."""

    memory: Memory
    ids: Tensor | None = None
    """The output id of each trailing memory position, or -1, `[batch, positions]`. None disables copying."""
    mixtures: Tensor | None = None
    """A topic distribution for each memory position before those in `ids`, `[batch, positions, topics]`."""
    copy_head: Callable[[Tensor, Tensor], Tensor] | None = None
    """Maps log-probabilities and decoder states to the logits that replace those log-probabilities."""


def build_generation_layer(states: Tensor, generator: nn.Linear) -> OutputLayer:
    """Return the output layer with logits (W h + b) / sqrt(d), where h is `states` and W, b are from `generator`."""
    scale = 1 / math.sqrt(states.shape[-1])
    return OutputLayer(states * scale, generator.weight, generator.bias * scale)


def compute_copy_logits(states: Tensor, memory: Memory) -> Tensor:
    """Return M h / sqrt(d), `[batch, steps, positions]`, where h is `states` and M is `memory.states`."""
    return states / math.sqrt(states.shape[-1]) @ memory.states.mT


class TopicDecoder(nn.Module):
    """A start embedding and an output layer for a Transformer that may be shared. The first outputs are the topics."""

    def __init__(self, embedding: TokenEmbedding, decoder: Transformer, output_size: int) -> None:
        super().__init__()
        self.embedding, self.decoder = embedding, decoder
        width = embedding.weight.shape[1]
        self.start_embedding = nn.Parameter(torch.randn(width) / math.sqrt(width))
        self.generator = nn.Linear(width, output_size)

    def forward(self, prefix: Tensor, sources: DecoderSources) -> Tensor:
        """Return the distribution after the start token and after each `prefix` vector, `[batch, steps, outputs]`."""
        return self._compute_distributions(
            torch.cat([self._expand_start_embedding(sources), prefix], 1), sources, 0, {}
        )

    def decode_greedy(self, sources: DecoderSources, length: int, candidate_count: int) -> tuple[Tensor, Tensor]:
        """Return the greedily decoded ids, `[batch, length]`, and the first step's distribution, `[batch, outputs]`.

        Only the first `candidate_count` outputs can be selected.
        """
        cache: KeyValueCache = {}
        first_distribution = self._compute_distributions(self._expand_start_embedding(sources), sources, 0, cache)
        decoded_ids = [compute_argmax(first_distribution[..., :candidate_count])]
        for step in range(1, length):
            vectors = functional.embedding(decoded_ids[-1], self.embedding.weight)
            decoded_ids.append(
                compute_argmax(self._compute_distributions(vectors, sources, step, cache)[..., :candidate_count])
            )
        return torch.cat(decoded_ids, 1), first_distribution[:, 0]

    def sample_sequence(self, sources: DecoderSources, length: int) -> tuple[Tensor, Tensor]:
        """Return each step's distribution, given Gumbel-softmax samples of the earlier steps, and the samples' noise.

        Both are `[batch, length, outputs]`. No gradient flows through a sample that is fed back, so sampling runs
        without autograd. One parallel pass over the samples then gives the same distributions and gradients as
        differentiating every step.
        """
        embedding_table = self.embedding.weight[: self.generator.out_features]
        noise = sample_gumbel_factors((len(sources.memory.mask), length, len(embedding_table)), embedding_table.device)
        with torch.no_grad():
            cache: KeyValueCache = {}
            vectors, samples = self._expand_start_embedding(sources), torch.empty_like(noise[:, 1:])
            for step in range(length - 1):
                sample = sample_gumbel_softmax(
                    self._compute_distributions(vectors, sources, step, cache), noise[:, step : step + 1]
                )
                samples[:, step : step + 1], vectors = sample, sample @ embedding_table
        # Autocast would reuse the weights that it cast under `no_grad`, which are detached from the parameters.
        torch.clear_autocast_cache()
        return self(samples @ embedding_table, sources), noise

    def _expand_start_embedding(self, sources: DecoderSources) -> Tensor:
        """Return the start embedding for each row of `sources`, `[batch, 1, width]`."""
        return self.start_embedding.expand(len(sources.memory.mask), 1, -1)

    def _compute_distributions(
        self, vectors: Tensor, sources: DecoderSources, step: int, cache: KeyValueCache
    ) -> Tensor:
        """Decode `vectors` from position `step`, update `cache`, and return distributions `[batch, steps, outputs]`."""
        states = self.decoder(
            self.embedding.add_position_encoding(vectors, step), memories=[sources.memory], cache=cache
        )
        if sources.ids is None:
            return self.generator(states).float().softmax(-1)
        logits = (
            build_generation_layer(states, self.generator).compute_logits(),
            compute_copy_logits(states, sources.memory),
        )
        distributions = mix_distributions(*logits, sources.ids, sources.mixtures)
        return (
            distributions
            if sources.copy_head is None
            else sources.copy_head((distributions + 1e-30).log(), states).softmax(-1)
        )


def mix_distributions(generation_logits: Tensor, copy_logits: Tensor, ids: Tensor, mixtures: Tensor | None) -> Tensor:
    """Return P(j) = g_j + sum over n of c_n pi_n(j), `[batch, steps, outputs]`.

    g and c come from one softmax over `generation_logits` and `copy_logits`. pi_n is a row of `mixtures` for the
    leading memory positions, and one-hot at `ids` for the remaining ones.
    """
    output_size, mixture_count = generation_logits.shape[-1], copy_logits.shape[-1] - ids.shape[-1]
    copy_logits = copy_logits.masked_fill(functional.pad(ids < 0, (mixture_count, 0)).unsqueeze(1), MASKED_LOGIT)
    probabilities = torch.cat([generation_logits, copy_logits], -1).float().softmax(-1)
    generation_weights, mixture_weights, copy_weights = probabilities.split(
        [output_size, mixture_count, ids.shape[-1]], -1
    )
    distributions = generation_weights.scatter_add(
        -1, ids.clamp(min=0).unsqueeze(1).expand_as(copy_weights), copy_weights
    )
    if mixtures is None:
        return distributions
    return distributions + functional.pad(mixture_weights @ mixtures, (0, output_size - mixtures.shape[-1]))


def sample_gumbel_factors(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return a tensor of `shape` with exp(g) for standard Gumbel noise g = -log(-log(u))."""
    return torch.rand(shape, device=device).clamp_(min=EPSILON).log_().neg_().reciprocal_()


def sample_gumbel_softmax(distribution: Tensor, noise_factors: Tensor) -> Tensor:
    """Return the Gumbel-softmax sample softmax(log p + g) at temperature 1, with the shape of `distribution` (p).

    `noise_factors` is exp(g), so no logarithm or exponential is computed.
    """
    weights = distribution * noise_factors
    return weights * weights.sum(-1, keepdim=True).reciprocal()
