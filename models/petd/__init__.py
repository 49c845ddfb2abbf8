"""PETD: personas select global topics that expand the path, and a selector picks the personas for the next turn."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from bench.data.examples import Example, Query, TrainingData
from bench.model import Topics
from bench.nn.batching import PAD, Batch, Columns
from bench.nn.decoding import DecoderState, compute_token_losses
from bench.nn.functions import compute_masked_average
from bench.nn.generator import Generator
from bench.nn.vocabulary import SubwordVocabulary
from bench.settings import Range

from .._published_results import CITATION, build_published_results
from .context import TokenContextEncoder
from .network import TopicNetwork
from .reply import ReplyNetwork
from .settings import PETDSettings
from .topics import PETDSelector


class PETD(Generator):
    """Persona-specific global topics, a contrastive persona selector, and a copying decoder."""

    name = "petd"
    title = "PETD"
    group = "main"
    citation = CITATION
    published = build_published_results(
        "Table 2",
        tgredial=(0.837, 0.899, 0.920, 17.076, 0.351, 0.224, 0.031, 0.176),
        personachat=(0.727, 0.904, 0.951, 13.462, 0.346, 0.252, 0.061, 0.254),
    )
    needs = ("personas",)
    takes_copy_head = True

    Selector = PETDSelector
    joint = True
    by_length = PETDSelector.by_length

    Settings = PETDSettings
    profiles = {
        "cpu": PETDSelector.profiles["cpu"]
        | {"decoder_layers": 2, "reply_learning_rate": 1e-3, "reply_batch_size": 32},
        "quick": PETDSelector.profiles["quick"] | {"decoder_layers": 1, "reply_learning_rate": 4e-3, "reply_epochs": 8},
        "suite": PETDSelector.profiles["suite"],
    }
    ablations = {
        "no-global-topics": {"expansion": "none"},
        "topic-similarity": {"expansion": "similarity"},
        "co-occurrence": {"expansion": "co-occurrence"},
        "no-personas": {"personas": False},
        "no-persona-selection": {"selection": "all"},
        "random-selection": {"selection": "random"},
        "no-auxiliary-task": {"auxiliary": "none"},
        "no-contrastive": {"auxiliary": "positive"},
    }
    ablation_descriptions = {
        "no-global-topics": "No global topics are added to the path.",
        "topic-similarity": "Global topics are chosen by embedding similarity instead of by persona.",
        "co-occurrence": "Global topics are chosen by co-occurrence in training dialogues instead of by persona.",
        "no-personas": "The model gets no personas, and so has no global topics and no auxiliary task.",
        "no-persona-selection": "All personas are used, with equal weights.",
        "random-selection": "Two random personas replace the selected ones.",
        "no-auxiliary-task": "The persona selector learns only through the main loss.",
        "no-contrastive": "The auxiliary loss has no penalty for the rejected personas.",
    }
    sweeps = {"tgredial": {"history": (1, 4, 7, 10), "persona_topics": (5, 10, 15, 20)}}
    search = {"learning_rate": Range(3e-5, 5e-3, log=True), "dropout": Range(0.0, 0.4)}

    selector: PETDSelector
    network: TopicNetwork
    vocabulary: SubwordVocabulary

    def set_up_network(self, data: TrainingData) -> None:
        """Build the selector that is trained jointly with the decoder.

        `frozen_context` is forced to false, because the decoder copies context tokens.
        """
        self.selector = PETDSelector(self.settings.model_copy(update={"frozen_context": False}), self.context)
        self.selector.set_up_network(data)
        self.network, self.weights = self.selector.network, self.selector.weights

    def encode_examples(self, examples: Sequence[Example], data: TrainingData) -> Columns:
        return self.selector.encode_examples(examples, data)

    def build_replier(self, data: TrainingData) -> nn.Module:
        """Return the reply network, which shares the context encoder's vocabulary and token embeddings."""
        assert isinstance(self.selector.inputs.utterance_encoder, SubwordVocabulary) and isinstance(
            self.network.context, TokenContextEncoder
        )
        self.vocabulary = self.selector.inputs.utterance_encoder
        return ReplyNetwork(self.settings, self.vocabulary, self.network.context.embedding)

    def encode_reply(self, queries: Sequence[Query], topics: Topics) -> Columns:
        """Return the selector's columns and `topic`: the first of each query's `topics`, or `PAD` if it has none."""
        top_topics = np.array([ranking[0] if len(ranking) else PAD for ranking in topics], dtype=np.int64)
        return {**self.selector.encode_network_inputs(queries), "topic": top_topics}

    def start(self, batch: Batch) -> DecoderState:
        """Run the topic network on `batch` and return the initial decoder state."""
        return self.replier(batch, self.network.compute_outputs(batch))

    def compute_reply_loss(self, batch: Batch) -> Tensor:
        """Return the scalar loss of Eq. 17 plus the selector's topic loss and auxiliary loss."""
        outputs, reply = self.network.compute_outputs(batch), batch["reply"]
        token_loss = compute_masked_average(
            compute_token_losses(self.replier(batch, outputs), reply), reply[:, 1:] >= 0
        )
        return token_loss + self.network.compute_loss(outputs, batch["labels"])
