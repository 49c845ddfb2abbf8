"""ECCF, reconstructed from its abstracts, from PETD's description and from ConceptFlow. See docs/models/eccf.md."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bench.data.examples import Query, TrainingData
from bench.model import Topics
from bench.nn.batching import Batch, Columns, Ragged
from bench.nn.functions import compute_cross_entropy, compute_masked_average
from bench.nn.generator import Generator
from bench.nn.vocabulary import SubwordVocabulary
from bench.settings import Range

from .._published_results import build_published_results
from .._routing import get_never_masked_topics
from .._target import TARGET_BONUS
from .graph import EnhancedGraph, encode_subgraphs
from .network import ECCFNetwork
from .reply import GatedCopyDecoder, GatedCopyDecoderState
from .settings import ECCFSettings


class ECCF(Generator):
    """Relation-aware attention over a commonsense graph with conversational flows added."""

    name = "eccf"
    title = "ECCF"
    group = "main"
    marks = ("reconstructed",)
    needs = ("graph",)
    aids = (TARGET_BONUS,)
    takes_copy_head = True
    citation = (
        "Li, Jiang, Si, Yang, Qiu, Zhang, Zhou and Yang. Enhancing Dialogue Generation with Conversational Concept "
        "Flows. Findings of EACL 2023."
    )
    published = build_published_results(
        "Table 2",
        tgredial=(0.601, 0.839, 0.852, 34.131, 0.263, 0.161, 0.017, 0.088),
        personachat=(0.634, 0.775, 0.839, 35.499, 0.257, 0.166, 0.038, 0.238),
    )

    Settings = ECCFSettings
    profiles = {
        "cpu": {
            "word_width": 64,
            "node_width": 32,
            "width": 96,
            "layers": 1,
            "graph_layers": 2,
            "heads": 2,
            "subgraph_nodes": 40,
            "context_tokens": 32,
            "learning_rate": 3e-3,
            "reply_learning_rate": 5e-3,
        },
        "quick": {
            "width": 64,
            "graph_layers": 1,
            "subgraph_nodes": 16,
            "context_tokens": 16,
            "learning_rate": 1e-2,
            "max_steps": 100,
            "reply_learning_rate": 1e-2,
        },
        "suite": {"word_width": 32, "subgraph_nodes": 8},
        "memorising": {"reply_learning_rate": 1e-2},
    }
    search = {
        "learning_rate": Range(1e-4, 1e-2, log=True),
        "dropout": Range(0.0, 0.5),
        "flows": Range(1, 20),
    }
    joint = True

    network: ECCFNetwork
    replier: GatedCopyDecoder
    vocabulary: SubwordVocabulary

    def build(self, data: TrainingData) -> ECCFNetwork:
        """Build the vocabulary and the enhanced graph from `data`, and return the untrained topic network."""
        settings, encoder = self.settings, self.load_pretrained_encoder(data)
        self.vocabulary = SubwordVocabulary(data, settings.subwords)
        self.graph = EnhancedGraph(data, settings.flows, settings.subgraph_nodes)
        return ECCFNetwork(
            settings,
            word_vectors=encoder.embed_words(self.vocabulary.token_texts, settings.word_width),
            node_vectors=encoder.embed_words(self.graph.nodes, settings.node_width),
            graph=self.graph,
            label_counts=torch.from_numpy(data.label_counts).float(),
        )

    def encode(self, queries: Sequence[Query]) -> Columns:
        """Return the columns `context` (token ids), `nodes` (subgraphs) and `target` (topic ids) for `queries`."""
        return {
            "context": Ragged(self.vocabulary.encode_contexts(queries, self.settings.context_tokens)),
            **encode_subgraphs(self.graph, queries, get_never_masked_topics(queries, self.settings.copy_head)),
            "target": Ragged(query.target for query in queries),
        }

    def build_replier(self, data: TrainingData) -> GatedCopyDecoder:
        """Return the untrained decoder. It can copy only the nodes whose name is a single token."""
        node_tokens = [
            token_ids[0] if len(token_ids) == 1 else -1 for token_ids in self.vocabulary.encode_texts(self.graph.nodes)
        ]
        return GatedCopyDecoder(self.settings, len(self.vocabulary), torch.tensor(node_tokens))

    def encode_reply(self, queries: Sequence[Query], topics: Topics) -> Columns:
        """Return the columns of `encode` and the column `topic`: the first of each query's `topics`."""
        return {**self.encode(queries), "topic": Ragged(ranking[:1] for ranking in topics)}

    def start(self, batch: Batch) -> GatedCopyDecoderState:
        """Encode `batch` and return the initial decoder state."""
        return GatedCopyDecoderState(self.network, self.replier, self.network.encode_context(batch), batch)

    def compute_reply_loss(self, batch: Batch) -> Tensor:
        """Return the joint loss on `batch`: the sum of the topic loss, the token loss and the gate loss."""
        decoder_state, targets = self.start(batch), batch["reply"][:, 1:]
        states = decoder_state.consume_tokens(batch["reply"][:, :-1])
        prediction = self.network.score_topics(decoder_state.encoded, batch)
        return (
            compute_cross_entropy(prediction.scores, batch["labels"], prediction.allowed)
            + compute_masked_average(decoder_state.compute_losses(states, targets), targets >= 0)
            + decoder_state.compute_gate_loss(states, targets)
        )
