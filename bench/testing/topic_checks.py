"""Conformance tests for topic selection."""

from pathlib import Path

import numpy as np
import pytest
from torch import Tensor, nn

from bench.nn.copy_head import CopyHead
from bench.nn.model import NeuralModel
from bench.nn.trainer import Stage
from bench.testing.fixtures import BaseChecks, ModelFixture, assert_explicit_device


class TopicChecks(BaseChecks):
    def test_scores_are_independent_of_batch(self, fixture: ModelFixture) -> None:
        self.require_task("topic")
        model, queries = fixture.get_trained_model(), [*fixture.build_queries(), *fixture.build_edge_case_queries()]
        batched_scores = fixture.compute_scores(model, queries)
        unbatched_scores = np.concatenate([fixture.compute_scores(model, [query]) for query in queries])
        reversed_batch_scores = fixture.compute_scores(model, queries[::-1])[::-1]
        for actual in (unbatched_scores, reversed_batch_scores):
            np.testing.assert_allclose(
                actual, batched_scores, rtol=1e-3, atol=1e-4, err_msg="other queries in the batch changed the scores"
            )

    def test_topic_training_is_reproducible(self, fixture: ModelFixture) -> None:
        """The two models use the same seed, or different seeds if the model class sets `deterministic`."""
        self.require_task("topic")
        self.require_reproducible_training()
        # The shared model may have cached sentence vectors from other batches, whose rounding differs.
        first_model, second_model = fixture.train_model(), fixture.train_model(seed=int(self.model.deterministic))
        self.assert_scores_match(
            fixture.compute_scores(first_model, fixture.build_queries()),
            fixture.compute_scores(second_model, fixture.build_queries()),
            "training is not reproducible",
        )

    def test_checkpoint_round_trip_preserves_scores(self, fixture: ModelFixture, tmp_path: Path) -> None:
        self.require_task("topic")
        model = fixture.get_trained_model()
        expected = fixture.compute_scores(model, fixture.build_queries())
        actual = fixture.compute_scores(fixture.save_and_reload_model(model, tmp_path), fixture.build_queries())
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4, err_msg="saving changed the scores")

    def test_edge_cases_produce_finite_scores(self, fixture: ModelFixture) -> None:
        self.require_task("topic")
        for query in fixture.build_edge_case_queries():
            assert np.isfinite(fixture.compute_scores(fixture.get_trained_model(), [query]).max()), (
                f"no finite score for {query}"
            )

    def test_each_ablation_changes_scores(self, fixture: ModelFixture) -> None:
        if not self.model.ablations:
            pytest.skip(f"{self.model.name} has no ablations")
        baseline_scores = fixture.compute_scores(fixture.get_trained_model(), fixture.build_queries())
        for name, overrides in self.model.ablations.items():
            ablated_scores = fixture.compute_scores(fixture.train_model(**overrides), fixture.build_queries())
            assert not np.array_equal(ablated_scores, baseline_scores), f"the ablation {name} changes no score"

    def test_trained_copy_head_changes_scores(self, fixture: ModelFixture) -> None:
        self.require_task("topic")
        if not self.model.takes_copy_head:
            pytest.skip(f"{self.model.name} does not support the copy head")
        model = fixture.train_model(copy_head=True)
        selector = getattr(model, "selector", model)
        copy_heads = [module for module in selector.network.modules() if isinstance(module, CopyHead)]
        assert any(head.bias.any() for head in copy_heads), "training did not update the copy head's bias"
        check_training_device(selector, selector.build_topic_stage(fixture.build_training_data()))
        enabled_scores = fixture.compute_scores(model, fixture.build_queries())
        for head in copy_heads:
            head.enabled = False
        assert not np.array_equal(fixture.compute_scores(model, fixture.build_queries()), enabled_scores), (
            "the copy head changes no score"
        )

    def test_topic_network_uses_explicit_device(self, fixture: ModelFixture) -> None:
        self.require_task("topic")
        if not isinstance(
            model := getattr(fixture.get_trained_model(), "selector", fixture.get_trained_model()), NeuralModel
        ):
            pytest.skip(f"{self.model.name} does not use the shared trainer")
        check_training_device(model, model.build_topic_stage(fixture.build_training_data()))
        batch = next(model.iter_batches(model.encode_network_inputs(fixture.build_queries())))
        with assert_explicit_device():
            model.network(batch)


def check_training_device(model: NeuralModel, stage: Stage) -> None:
    """Assert that `stage` would train on a GPU, without needing one.

    It fails if the loss creates a tensor on the default device, or if a module has a tensor attribute that is neither
    a parameter nor a buffer, which `to` would not move.
    """
    for module in stage.module.modules():
        unregistered_names = [name for name, value in vars(module).items() if isinstance(value, Tensor)]
        assert not unregistered_names, (
            f"{type(module).__name__}.{unregistered_names[0]} must be a buffer, or it stays on the CPU"
        )
    batch = next(model.iter_batches(stage.columns))
    saved_buffers = {name: buffer.clone() for name, buffer in stage.module.named_buffers()}
    try:
        with assert_explicit_device():
            nn.Module.train(stage.module)
            assert stage.loss(batch).isfinite()
    finally:
        stage.module.eval().load_state_dict(saved_buffers, strict=False)
