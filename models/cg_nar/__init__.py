"""CG-nAR: plans concepts on a transition graph, then inserts the reply around them. See docs/models/cg-nar.md."""

import math
import random
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from statistics import median_low

import numpy as np
import torch
from torch import Tensor

from bench.data.examples import Example, Query, TrainingData
from bench.model import Topics
from bench.nn.batching import Batch, Columns, DeduplicatedColumn, Ragged, make_batch
from bench.nn.reply_model import ReplyModel
from bench.nn.trainer import Stage
from bench.nn.vocabulary import SubwordVocabulary
from bench.settings import Range

from .._published_results import build_published_results
from .._routing import build_mask_columns
from .._target import TARGET_BONUS
from .graph import GraphAutoEncoder, build_transition_graph
from .planner import HeadColumn, Planner
from .reply import CanvasColumn, InsertionTransformer
from .settings import CGNARSettings

GRAPH_BATCH_COUNT = 10
"""Number of batches per auto-encoder epoch. It is small because each step encodes the whole graph."""
PENALTIES = [step / 8 for step in range(64)]
"""Candidate values of `InsertionTransformer.none_penalty`, in ascending order."""
CALIBRATION_SAMPLE_SIZE = 64
"""Maximum number of validation examples on which `none_penalty` is calibrated."""


class CGNAR(ReplyModel):
    """Plans concepts on a graph of topic transitions, and inserts the reply around them."""

    name = "cg-nar"
    title = "CG-nAR"
    group = "main"
    citation = (
        "Zou, Liu, Hu and Zhang. Thinking Clearly, Talking Fast: Concept-Guided Non-Autoregressive Generation for "
        "Open-Domain Dialogue Systems. EMNLP 2021."
    )
    published = build_published_results(
        "Table 2",
        tgredial=(0.566, 0.764, 0.829, 52.417, 0.161, 0.103, 0.015, 0.047),
        personachat=(0.542, 0.592, 0.613, 18.237, 0.184, 0.134, 0.041, 0.237),
    )
    aids = (TARGET_BONUS,)
    takes_copy_head = True

    Settings = CGNARSettings
    profiles = {
        "cpu": {
            "width": 64,
            "heads": 2,
            "feed_forward": 128,
            "utterance_layers": 1,
            "context_layers": 1,
            "planner_layers": 1,
            "decoder_layers": 2,
            "utterances": 2,
            "utterance_tokens": 24,
            "concept_width": 48,
            "graph_hidden": 64,
            "dropout": 0.1,
            "concept_dropout": 0.1,
            "warmup_steps": 100,
            "patience": 3,
            "learning_rate": 4e-3,
            "reply_learning_rate": 8e-3,
            "canvases": 2,
            "reply_tokens": 40,
        },
        "quick": {
            "width": 48,
            "decoder_layers": 1,
            "utterances": 1,
            "concept_width": 32,
            "graph_steps": 20,
            "warmup_steps": 20,
            "learning_rate": 1e-2,
            "max_steps": 80,
            "reply_learning_rate": 1.5e-2,
            "reply_max_steps": 100,
            "canvases": 1,
            "reply_tokens": 30,
        },
        "suite": {"graph_steps": 2, "rounds": 5, "longest_plan": 3},
        "memorising": {
            "concept_dropout": 0.0,
            "canvases": 4,
            "reply_epochs": 120,
            "reply_learning_rate": 1e-2,
            "utterances": 3,
        },
    }
    search = {
        "learning_rate": Range(1e-5, 1e-2, log=True),
        "concept_dropout": Range(0.0, 0.5),
    }
    joint = True
    by_length = ("plan",)

    network: Planner
    replier: InsertionTransformer

    def build(self, data: TrainingData) -> Planner:
        """Build the vocabulary and transition graph, pretrain topic embeddings, and return the untrained planner."""
        settings, self.stop_id = self.settings, len(data.topics)
        self.vocabulary = SubwordVocabulary(data, settings.subwords)
        graph = build_transition_graph(data.train.dialogues, len(data.topics))
        self.neighbours = Ragged(sorted(graph.adj.get(concept, ())) for concept in range(self.stop_id + 1))
        embeddings = self.embed_topics(np.array(graph.edges, dtype=np.int64).reshape(-1, 2), data)
        median_label_count = median_low([len(example.labels) for example in data.train.topic_examples] or [1])
        label_counts = torch.from_numpy(data.label_counts).float()
        return Planner(
            settings, len(self.vocabulary), embeddings, label_counts, min(settings.shortest_plan, median_label_count)
        )

    def embed_topics(self, edges: np.ndarray, data: TrainingData) -> Tensor:
        """Train the graph auto-encoder on `edges`, [edges, 2], and return its means, [topics, concept_width].

        If `edges` is empty, training is skipped, and the means are a random projection of the word vectors.
        """
        settings, encoder = self.settings, self.load_pretrained_encoder(data)
        features = encoder.embed_words(data.topics, encoder.width)
        network = GraphAutoEncoder(features, edges, settings.graph_hidden, settings.concept_width).to(
            self.context.device
        )
        if len(edges):
            stage = Stage(
                name="graph",
                module=network,
                columns={"edge": edges},
                loss=network.compute_loss,
                validate=network.compute_validation_score,
                learning_rate=settings.graph_learning_rate,
                batch_size=math.ceil(len(edges) / GRAPH_BATCH_COUNT),
                epochs=0,
                max_steps=settings.graph_steps,
            )
            self.train_stage(stage)
        return network.eval().encode().detach().cpu()

    def get_learning_rate_factor(self, stage: Stage, step: int, epoch: int) -> float:
        """Return the learning rate factor: linear warm-up, then inverse square root decay. The graph stage uses 1."""
        warmup_ratio = step / self.settings.warmup_steps
        return 1.0 if stage.name == "graph" else min(warmup_ratio, warmup_ratio**-0.5)

    def encode(self, queries: Sequence[Query]) -> Columns:
        """Return the planner's columns: the mask inputs, each utterance's tokens and concepts, and the heads."""
        settings, stop_only = self.settings, (self.stop_id,)
        texts = ([turn.text for turn in query.history[-settings.utterances :]] or [""] for query in queries)
        concepts = [[turn.topics or stop_only for turn in query.history] or [stop_only] for query in queries]
        heads = (
            sorted({topic for topic in row[-1] if self.neighbours.lengths[topic]}) or stop_only for row in concepts
        )
        return {
            **build_mask_columns(queries, settings.copy_head),
            # Newest first, so that an utterance's position encodes its recency regardless of the history's length.
            "utterances": DeduplicatedColumn((row[::-1] for row in texts), self._tokenize_utterances, ""),
            "concepts": DeduplicatedColumn(concepts, Ragged, stop_only),
            "heads": HeadColumn(Ragged(heads), self.neighbours),
        }

    def encode_examples(self, examples: Sequence[Example], data: TrainingData) -> Columns:
        """Return the input columns of `examples` and the column `plan`: STOP, the labels in order of mention, STOP."""
        plans = Ragged(
            [self.stop_id, *sort_labels_by_mention(example, data.topics), self.stop_id] for example in examples
        )
        return {**self.encode_network_inputs([example.query for example in examples]), "plan": plans}

    def loss(self, batch: Batch) -> Tensor:
        """Return the planner's mean negative log-likelihood on `batch`."""
        return self.network.compute_loss(self.network.encode_context(batch), batch)

    def build_replier(self, data: TrainingData) -> InsertionTransformer:
        return InsertionTransformer(self.settings, self.vocabulary)

    def select_training_topics(self, labels: Sequence[int], predicted: Sequence[int]) -> Sequence[int]:
        """Return `labels`: a training reply is conditioned on its true topics only."""
        return labels

    def encode_reply(self, queries: Sequence[Query], topics: Topics) -> Columns:
        """Return the planner's input columns for `queries` and the column `topics`."""
        return {**self.encode_network_inputs(queries), "topics": Ragged(topics)}

    def encode_references(self, examples: Sequence[Example], data: TrainingData) -> Columns:
        """Return the column `reply`, which samples canvases from the reference replies of `examples`."""
        replies = [
            self._add_boundary_tokens(token_ids)
            for token_ids in self.vocabulary.encode_texts([example.reply or "" for example in examples])
        ]
        concept_tokens = [[self.vocabulary.topic_token_ids[label] for label in example.labels] for example in examples]
        return {"reply": CanvasColumn(replies, concept_tokens, self.settings, self.replier.none_id)}

    def encode_validation_examples(self, examples: Sequence[Example], data: TrainingData) -> Columns:
        """Return the validation columns of `examples`, with the first `min_plan_length` predicted topics as labels.

        Every canvas therefore contains those predicted topics that occur in the reference, instead of the true labels.
        """
        queries = [example.query for example in examples]
        plans = [tuple(ranking[: self.network.min_plan_length]) for ranking in self.predict_reply_topics(queries, data)]
        relabelled_examples = [replace(example, labels=plan) for example, plan in zip(examples, plans, strict=True)]
        return {**self.encode_reply(queries, plans), **self.encode_references(relabelled_examples, data)}

    def compute_reply_loss(self, batch: Batch) -> Tensor:
        """Return the joint loss on `batch`: the planner's loss plus the insertion loss."""
        encoded = self.network.encode_context(batch)
        return self.network.compute_loss(encoded, batch) + self.replier.compute_loss(batch, encoded.memory)

    def validate_replies(self, columns: Columns) -> float:
        """Return the negated mean insertion loss. A fixed seed gives the same canvases after every epoch."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            losses = [
                self.replier.compute_loss(batch, self.network.encode_utterances(batch)).item()
                for batch in self.iter_batches(columns)
            ]
        return -sum(losses) / max(len(losses), 1)

    def train_replier(self, data: TrainingData) -> None:
        """Train the planner and the Insertion Transformer, then calibrate `none_penalty` on a validation sample."""
        super().train_replier(data)
        if valid_examples := data.valid.reply_examples:
            self.calibrate_penalty(
                random.Random(0).sample(valid_examples, min(len(valid_examples), CALIBRATION_SAMPLE_SIZE)), data
            )

    def calibrate_penalty(self, examples: Sequence[Example], data: TrainingData) -> None:
        """Set `replier.none_penalty` to the smallest of `PENALTIES` at which the replies to `examples` are long enough.

        Their total length must reach `settings.least_length` times that of the references. A gap's probability mass is
        distributed over all tokens that could fill it, so "none" can be the argmax even when its probability is low.
        Without a penalty, a small model outputs only its plan.
        """
        settings, queries = self.settings, [example.query for example in examples]
        topics = self.predict_reply_topics(queries, data)
        references = self.vocabulary.encode_texts([example.reply or "" for example in examples])
        min_total_length = settings.least_length * sum(
            min(len(token_ids), settings.reply_tokens) for token_ids in references
        )

        def measure_total_length(penalty: float) -> int:
            """Set `replier.none_penalty` to `penalty`, and return the total token count of the generated replies."""
            self.replier.none_penalty = penalty
            return sum(map(len, self._generate_token_ids(queries, topics)))

        self.replier.none_penalty = PENALTIES[
            bisect_left(PENALTIES, min_total_length, hi=len(PENALTIES) - 1, key=measure_total_length)
        ]

    def generate(self, queries: Sequence[Query], topics: Topics) -> list[str]:
        """Return a reply to each of `queries`, generated by insertion around its first `topics`."""
        return [self.vocabulary.decode_tokens(token_ids) for token_ids in self._generate_token_ids(queries, topics)]

    @torch.no_grad()
    def _generate_token_ids(self, queries: Sequence[Query], topics: Topics) -> list[list[int]]:
        """Return the token ids of each query's reply.

        The initial canvas holds the query's first n `topics`, where n is the length of the plan that `self.network`
        decodes, and at least 1.
        """
        replies = []
        for batch in self.iter_batches(self.encode_reply(queries, topics)):
            encoded = self.network.encode_context(batch)
            plan_lengths = (self.network.decode_plan(encoded, batch).sequence >= 0).sum(1).clamp(min=1).tolist()
            canvases = Ragged(map(self._build_initial_canvas, batch["topics"].tolist(), plan_lengths))
            padded_canvases = make_batch({"canvases": canvases}, np.arange(len(canvases)), self.context.device)[
                "canvases"
            ]
            replies += self.replier.complete_canvases(padded_canvases, encoded.memory)
        return replies

    def _build_initial_canvas(self, topics: list[int], plan_length: int) -> list[int]:
        """Return the token ids of the first `plan_length` `topics`, between the start and end tokens."""
        return self._add_boundary_tokens(
            [*chain(*(self.vocabulary.topic_token_ids[topic] for topic in topics[:plan_length] if topic >= 0))]
        )

    def _add_boundary_tokens(self, token_ids: list[int]) -> list[int]:
        """Return `token_ids`, truncated to `settings.reply_tokens`, between the start and end tokens."""
        return [self.vocabulary.start, *token_ids[: self.settings.reply_tokens], self.vocabulary.end]

    def _tokenize_utterances(self, texts: list[str]) -> Ragged:
        """Return, for each of `texts`, the start token followed by at most `settings.utterance_tokens` token ids."""
        return Ragged(
            [self.vocabulary.start, *token_ids[: self.settings.utterance_tokens]]
            for token_ids in self.vocabulary.encode_texts(texts)
        )


def sort_labels_by_mention(example: Example, topic_names: Sequence[str]) -> list[int]:
    """Return the distinct labels of `example`, sorted by first occurrence in its reply. Absent labels come last.

    A plan must have the reply's order, because insertion cannot reorder tokens.
    """
    reply = (example.reply or "").lower()
    return sorted(dict.fromkeys(example.labels), key=lambda label: len(reply.partition(topic_names[label].lower())[0]))
