"""CKC: keyword prediction and retrieval over a commonsense graph. See docs/models/ckc.md."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import compress

import torch
from scipy import sparse
from torch import nn

from bench.data.examples import Example, Query, TrainingData
from bench.metadata import PublishedResult
from bench.model import Prediction, Topics
from bench.nn.batching import Batch, Columns, Ragged
from bench.nn.functions import lookup, masked_mean
from bench.nn.trainer import Stage
from bench.nn.vocabulary import SubwordVocabulary
from bench.settings import Range

from .._graphs import get_commonsense_graph
from .._retrieval import KEYWORD_COUNT, HierarchicalEncoder, Retriever
from .._routing import RoutingLayer, build_mask_columns, get_never_masked_topics
from .._sparse import CurrentTopicSumColumn
from .._target import TARGET_BONUS
from .graph import ConceptGraph, GraphLayer, NeighbourhoodColumn, PhraseFinder, merge_concept_summary
from .reply import ConceptDualEncoder
from .settings import CKCSettings

UTTERANCE_COUNT = 2
"""Number of most recent utterances that the topic predictor encodes."""
DECAY_BY_STAGE = {"topic": 0.9, "reply": 0.99}
"""Per-epoch coefficient of the inverse-time learning rate decay, by stage name."""
VARIANT_NOTE = "The released predictor takes no target, so this is an undescribed variant."


class ConceptPredictor(nn.Module):
    """Predicts topics from the graph states of the current topics and mentioned concepts, and from the text."""

    def __init__(self, settings: CKCSettings, word_embeddings: nn.Parameter, topic_count: int) -> None:
        super().__init__()
        self.word_embeddings = word_embeddings
        self.graph_layer = GraphLayer(settings.width)
        self.text_encoder = HierarchicalEncoder(settings, bidirectional=False)
        self.output = nn.Linear(settings.width + settings.hidden, topic_count)
        self.routing = RoutingLayer(settings.width + settings.hidden)

    def forward(self, batch: Batch) -> Prediction:
        """Return the topic logits and neighbour mask, each [batch, topics], and a summary, [batch, width + hidden]."""
        node_states = self.graph_layer(self.word_embeddings, batch, "nodes")[1]
        keyword_indices, concept_indices = batch["nodes_keywords"], batch["nodes_concepts"]
        keyword_summary, concept_summary = (
            masked_mean(lookup(node_states, indices), indices >= 0) for indices in (keyword_indices, concept_indices)
        )
        summary = torch.cat(
            [
                merge_concept_summary(keyword_summary, concept_summary, concept_indices),
                self.text_encoder(self.word_embeddings, batch),
            ],
            -1,
        )
        return self.routing(self.output(summary), batch["neighbour_counts"] > 0, summary, batch)


class CKC(Retriever):
    """Predicts among the current topics' commonsense neighbours with a gated graph layer, and retrieves a reply."""

    name = "ckc"
    title = "CKC"
    group = "main"
    citation = "Zhong, Liu, Wang and Miao. Keyword-Guided Neural Conversational Model. AAAI 2021."
    needs = ("graph",)
    aids = (TARGET_BONUS,)
    takes_copy_head = True
    Settings = CKCSettings
    profiles = {
        "cpu": {
            "learning_rate": 1.5e-2,
            "patience": 4,
            "reply_learning_rate": 5e-3,
            "context_tokens": 48,
            "context_concepts": 16,
        },
        "quick": {"max_steps": 100, "context_tokens": 32, "context_concepts": 8},
    }
    search = {"learning_rate": Range(1e-4, 1e-1, log=True)}
    published = [
        PublishedResult(
            family="tgredial",
            track="target",
            source="SGTA, Table 1",
            protocol=f"By label. {VARIANT_NOTE} Its graph is not named.",
            figures={"hit@1": 0.5914, "hit@3": 0.7857, "hit@5": 0.8265},
        ),
        PublishedResult(
            family="tgredial",
            track="no-target",
            source="SGTA, Table 1",
            protocol="By label. The released code drops test labels outside its mask; this run may have too.",
            figures={"hit@1": 0.3269, "hit@3": 0.4505, "hit@5": 0.4961},
        ),
        PublishedResult(
            family="personachat",
            track="target",
            source="PETD, Table 2",
            protocol=f"Not stated. {VARIANT_NOTE}",
            figures={"hit@1": 0.583, "hit@3": 0.733, "hit@5": 0.773},
        ),
    ]

    def build(self, data: TrainingData) -> nn.Module:
        """Build the vocabulary, concept graph and topic adjacency from `data`, and return the untrained predictor."""
        settings, topic_count, graph = self.settings, len(data.topics), get_commonsense_graph(data, self.name)
        self.vocabulary = SubwordVocabulary(data, settings.subwords)
        self.graph = ConceptGraph(graph, settings.least_weight, self.tokenize_texts(graph.nodes), data.language)
        self.keyword_finder = PhraseFinder(data.topics, range(topic_count), data.language)
        self.topic_adjacency = self.graph.adjacency[:topic_count, :topic_count] + sparse.eye_array(
            topic_count, dtype="float32"
        )
        return ConceptPredictor(settings, self.build_embeddings(data, self.vocabulary.token_texts), topic_count)

    def get_learning_rate_factor(self, stage: Stage, step: int, epoch: int) -> float:
        """Return the learning rate factor: inverse-time decay in `epoch`."""
        return 1 / (1 + DECAY_BY_STAGE[stage.name] * epoch)

    def encode(self, queries: Sequence[Query]) -> Columns:
        """Return the predictor's columns: the mask inputs, the last utterances, and the keyword and concept nodes."""
        concepts = self._find_concepts(
            [utterance.text for utterance in query.history[-UTTERANCE_COUNT:]] for query in queries
        )
        return {
            **build_mask_columns(queries, self.settings.copy_head),
            "neighbour_counts": CurrentTopicSumColumn(queries, self.topic_adjacency),
            "utterances": self.encode_utterances(queries, UTTERANCE_COUNT),
            "nodes": NeighbourhoodColumn(self.graph, keywords=(query.current for query in queries), concepts=concepts),
        }

    def encode_examples(self, examples: Sequence[Example], data: TrainingData) -> Columns:
        """Return the training columns of `examples`, excluding those whose labels are all masked and have no loss."""
        neighbours = [set(row) for row in self.topic_adjacency.tolil().rows]

        def has_allowed_label(example: Example, never_masked: Sequence[int]) -> bool:
            """Return whether the mask allows a label of `example`. Without current topics, it allows all labels."""
            current_topics = example.query.current
            return not current_topics or any(
                label in never_masked or any(label in neighbours[topic] for topic in current_topics)
                for label in example.labels
            )

        never_masked = get_never_masked_topics([example.query for example in examples], self.settings.copy_head)
        return super().encode_examples(list(compress(examples, map(has_allowed_label, examples, never_masked))), data)

    def build_replier(self, data: TrainingData) -> nn.Module:
        """Return the untrained dual encoder, which has separate word embeddings from the predictor."""
        return ConceptDualEncoder(self.settings, self.build_embeddings(data, self.vocabulary.token_texts))

    def encode_reply(self, queries: Sequence[Query], topics: Topics) -> Columns:
        """Return the context columns: the history's tokens and concepts, and the first `KEYWORD_COUNT` `topics`."""
        concepts = self._find_concepts([utterance.text for utterance in query.history] for query in queries)
        return {
            "context": Ragged(self.vocabulary.encode_contexts(queries, self.settings.context_tokens)),
            "context_nodes": NeighbourhoodColumn(
                self.graph,
                keywords=(ranking[:KEYWORD_COUNT] for ranking in topics),
                concepts=(row[-self.settings.context_concepts :] for row in concepts),
            ),
        }

    def encode_candidates(self, texts: Sequence[str]) -> Columns:
        """Return the candidate columns: the tokens of `texts`, and the keywords and concepts that they mention."""
        concepts = (row[: self.settings.utterance_tokens] for row in self._find_concepts([text] for text in texts))
        return {
            "candidate": self.tokenize_texts(texts),
            "candidate_nodes": NeighbourhoodColumn(
                self.graph, keywords=map(self.keyword_finder, texts), concepts=concepts
            ),
        }

    def _find_concepts(self, text_groups: Iterable[Sequence[str]]) -> list[list[int]]:
        """Return the node ids that each of `text_groups` mentions, or empty lists if `settings.concepts` is false."""
        find_nodes = cache(self.graph.concept_finder)
        return [
            [node for text in texts for node in find_nodes(text)] if self.settings.concepts else []
            for texts in text_groups
        ]
