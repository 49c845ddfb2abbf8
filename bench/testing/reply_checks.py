"""Conformance tests for reply generation."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pytest
import torch

from bench.data.corpus import Language
from bench.data.examples import Example, Split, TrainingData
from bench.data.text.tokenization import tokenize_words
from bench.inference.replies import generate_replies
from bench.nn.batching import Columns
from bench.nn.generator import Generator
from bench.nn.reply_model import ReplyModel
from bench.nn.trainer import Trainer
from bench.scoring.model_output import ModelOutput
from bench.testing.fixtures import BaseChecks, ModelFixture, assert_explicit_device
from bench.testing.topic_checks import check_training_device

OVERFITTING_SETTINGS: dict[str, Any] = {
    "dropout": 0.0,
    "no_repeat": 0,
    "patience": 1000,
    "reply_batch_size": 20,
    "reply_epochs": 60,
    "reply_learning_rate": 3e-3,
    "reply_max_steps": 0,
    "reply_tokens": 30,
}
MIN_REPRODUCED_REPLIES = 18
"""The number of its 20 training replies that an overfitted generator must reproduce."""
OVERFITTING_CHECK_INTERVAL = 10
"""The number of epochs between two counts of the reproduced replies."""


class ReplyChecks(BaseChecks):
    def generate_outputs(
        self, fixture: ModelFixture, examples: list[Example], model: Any = None, batch_size: int = 256
    ) -> list[ModelOutput]:
        """Return the output of `model` (by default the shared one) for each example. Skip if it cannot reply."""
        self.require_task("reply")
        return generate_replies(
            model or fixture.get_trained_model("reply"), examples, fixture.corpus.topics, batch_size
        )

    def get_generator(self, fixture: ModelFixture) -> Generator:
        """Return the trained reply model. Skip the test unless it is a `Generator`."""
        self.require_task("reply")
        if not issubclass(self.model, Generator):
            pytest.skip(f"{self.model.name} is not an autoregressive Generator")
        return fixture.get_trained_model("reply")

    def test_replies_are_independent_of_references(self, fixture: ModelFixture) -> None:
        """The model receives each reference after it replies, to compute the likelihood. It must not retain it."""
        examples = fixture.build_examples("reply")[:6]
        altered_examples = [replace(example, reply="now something else instead") for example in examples]
        replies = [
            [output.reply for output in self.generate_outputs(fixture, batch)]
            for batch in (examples, altered_examples, examples)
        ]
        assert replies[0] == replies[1] == replies[2], "a reference changed a reply"

    def test_reply_outputs_are_independent_of_batch(self, fixture: ModelFixture) -> None:
        # Distinct dialogue indices put short and long histories in the same batch.
        examples = [
            replace(example, dialogue=index) for index, example in enumerate(fixture.build_examples("reply")[:8])
        ]
        batched, unbatched = (
            self.generate_outputs(fixture, examples),
            self.generate_outputs(fixture, examples, batch_size=1),
        )
        assert [output.reply for output in batched] == [output.reply for output in unbatched], (
            "batching changed a reply"
        )
        losses = [[output.loss or 0 for output in outputs] for outputs in (batched, unbatched)]
        np.testing.assert_allclose(losses[0], losses[1], rtol=1e-3, err_msg="batching changed a likelihood")

    def test_reply_outputs_are_reproducible(self, fixture: ModelFixture, tmp_path: Path) -> None:
        """The model is saved and reloaded. On a CPU it is retrained first, with another seed if it is deterministic."""
        examples = fixture.build_examples("reply")[:4]
        expected = self.generate_outputs(fixture, examples)
        seed = int(self.model.build_metadata("reply").deterministic)
        model = fixture.train_model("reply", seed=seed) if self.device == "cpu" else fixture.get_trained_model("reply")
        actual = self.generate_outputs(fixture, examples, fixture.save_and_reload_model(model, tmp_path))
        assert [output.reply for output in actual] == [output.reply for output in expected]
        np.testing.assert_allclose(
            [output.loss or 0 for output in actual], [output.loss or 0 for output in expected], rtol=1e-4
        )

    def test_edge_cases_produce_valid_reply_outputs(self, fixture: ModelFixture) -> None:
        references = ["", "龘 🙂", "word " * 300, "fine", "fine"]
        for query, reference in zip(fixture.build_edge_case_queries(), references, strict=True):
            (output,) = self.generate_outputs(fixture, [Example(query, (), reference, 0, 0)])
            assert isinstance(output.reply, str)
            assert output.loss is None or 0 <= output.loss < np.inf

    @torch.no_grad()
    def test_token_losses_are_normalized_log_probabilities(self, fixture: ModelFixture) -> None:
        """Perplexity is computed from the decoder's losses, so evaluate them for every token at one state."""
        model = self.get_generator(fixture)
        batch = next(model.iter_batches(model.encode_reply(fixture.build_queries("reply")[:1], [[0, 1, 2, 3, 4]])))
        decoder_state = model.start(batch)
        hidden = decoder_state.consume_tokens(torch.tensor([[model.vocabulary.start]], device=self.device))
        expected = decoder_state.compute_logits(hidden).log_softmax(-1)[0]
        targets = torch.arange(expected.shape[-1], device=self.device).unsqueeze(0)
        losses = torch.cat([decoder_state.compute_losses(hidden, target) for target in targets.split(1, 1)], 1)
        assert losses.neg().exp().sum().item() == pytest.approx(1, abs=1e-3)
        torch.testing.assert_close(-losses, expected, rtol=1e-3, atol=1e-3)

    @torch.no_grad()
    def test_incremental_decoding_matches_full_decoding(self, fixture: ModelFixture) -> None:
        model = self.get_generator(fixture)
        columns = model.encode_reply_examples(fixture.build_examples("reply")[:6], fixture.build_training_data())
        batch = next(model.iter_batches(columns))
        tokens = batch.pop("reply")[:, :6].clamp(min=0)
        batch.pop("labels", None)
        full_state, incremental_state = model.start(batch), model.start(batch)
        step_logits = [
            incremental_state.compute_logits(incremental_state.consume_tokens(token)) for token in tokens.split(1, 1)
        ]
        expected = full_state.compute_logits(full_state.consume_tokens(tokens)).log_softmax(-1)
        torch.testing.assert_close(torch.cat(step_logits, 1).log_softmax(-1), expected, rtol=1e-3, atol=1e-3)

    def test_generator_overfits_twenty_examples(self, fixture: ModelFixture) -> None:
        self.require_task("reply")
        if "reply_tokens" not in self.model.Settings.model_fields:
            pytest.skip(f"{self.model.name} is not a trained generator")
        data = fixture.build_training_data()
        last_examples = {example.dialogue: example for example in data.train.reply_examples if example.labels}
        subset = Split(data.train.dialogues, list(last_examples.values())[:20])
        overrides = {
            name: value for name, value in OVERFITTING_SETTINGS.items() if name in self.model.Settings.model_fields
        }
        model = _train_until_overfitted(
            self.model,
            self.device,
            replace(data, train=subset, valid=subset),
            overrides | self.model.get_profile_overrides("memorising"),
        )
        assert _count_reproduced_replies(model, subset.examples, data.language) >= MIN_REPRODUCED_REPLIES

    def test_reply_network_uses_explicit_device(self, fixture: ModelFixture) -> None:
        self.require_task("reply")
        if not isinstance(model := fixture.get_trained_model("reply"), ReplyModel):
            pytest.skip(f"{self.model.name} does not use the shared trainer")
        check_training_device(model, model.build_reply_stage(fixture.build_training_data()))
        queries, reply_topics = fixture.build_queries("reply")[:2], [[0, 1, 2, 3, 4]] * 2
        model.generate(queries, reply_topics)  # Fills the caches of frozen embeddings, which are created on the CPU.
        with assert_explicit_device():
            model.generate(queries, reply_topics)


def _count_reproduced_replies(model: ReplyModel, examples: Sequence[Example], language: Language) -> int:
    """Return the number of `examples` for which `model` generates exactly the words of the reference reply."""
    reply_topics = [model.select_training_topics(example.labels, range(5)) for example in examples]
    replies = model.generate([example.query for example in examples], reply_topics)
    return sum(
        tokenize_words(reply, language) == tokenize_words(example.reply or "", language)
        for reply, example in zip(replies, examples, strict=True)
    )


def _train_until_overfitted(model_class: Any, device: str, data: TrainingData, overrides: dict[str, Any]) -> ReplyModel:
    """Return a reply model of `model_class` that is trained on `data` with setting `overrides`.

    Training stops before `reply_epochs` once the model reproduces more than `MIN_REPRODUCED_REPLIES` training replies.
    """
    epoch_numbers, is_overfitted, is_finished = count(1), False, Trainer._is_finished

    def validate_replies(model: ReplyModel, columns: Columns) -> float:
        nonlocal is_overfitted
        if next(epoch_numbers) % OVERFITTING_CHECK_INTERVAL == 0:
            reply_count = _count_reproduced_replies(model, data.train.examples, data.language)
            is_overfitted = reply_count > MIN_REPRODUCED_REPLIES
        return model_class.validate_replies(model, columns)

    def should_stop(trainer: Trainer) -> bool:
        return (is_overfitted and trainer.stage.name == "reply" and bool(trainer.curve)) or is_finished(trainer)

    # The selector is barely trained, so validation conditions on the same topics as training.
    methods = {"encode_validation_examples": ReplyModel.encode_reply_examples, "validate_replies": validate_replies}
    fixture = ModelFixture(type("OverfittingModel", (model_class,), methods), device)
    with patch.object(Trainer, "_is_finished", should_stop):
        return fixture.train_model("reply", data, **overrides)
