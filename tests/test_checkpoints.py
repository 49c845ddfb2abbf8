"""A checkpoint is loaded with its embedded source code, regardless of later changes to the package."""

import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location

import numpy as np
import pytest

import bench
from bench import BenchError
from bench.data.dataset import DataFolder
from bench.imports.module_finder import Source
from bench.imports.snapshot_importer import SnapshotImporter
from bench.inference.batch_inference import predict_batch
from bench.model import RunContext
from bench.registry import Registry
from bench.runs.execution.restoration import restore_topic_model
from bench.runs.planning.job import snapshot_model_source
from bench.runs.planning.run_data import RunData
from bench.runs.storage import checkpoint
from bench.runs.storage.record import RunRecord
from bench.runs.storage.run_store import CHECKPOINT_FILE, save_record
from bench.testing import ModelFixture


def predict_scores(model, fixture):
    return predict_batch(model, fixture.build_queries(), len(fixture.corpus.topics)).scores


def save_popular_checkpoint(fixture, directory, negate_scores):
    """Save the trained `popular` model. With `negate_scores`, the embedded source differs from the current source."""
    entry = Registry().get_entry("popular")
    modules = snapshot_model_source(entry)[0].modules
    if negate_scores:
        path, text = modules[entry.module]
        modules = modules | {entry.module: Source(path, text.replace(b"np.tile(self.counts", b"np.tile(-self.counts"))}
    checkpoint.save_checkpoint(directory / CHECKPOINT_FILE, fixture.get_trained_model(), fixture.corpus.topics, modules)


@pytest.fixture(scope="module")
def popular_fixture():
    return ModelFixture(Registry().load_model_class("popular"))


@pytest.fixture(scope="module")
def dkrn_fixture():
    return ModelFixture(Registry().load_model_class("dkrn"))


def test_load_checkpoint_uses_embedded_source(popular_fixture, tmp_path):
    save_popular_checkpoint(popular_fixture, tmp_path, negate_scores=False)
    current_model = checkpoint.load_checkpoint(tmp_path, "cpu").model
    assert isinstance(current_model, popular_fixture.model_class)

    save_popular_checkpoint(popular_fixture, tmp_path, negate_scores=True)
    actual = predict_scores(checkpoint.load_checkpoint(tmp_path, "cpu").model, popular_fixture)
    expected = -predict_scores(current_model, popular_fixture)
    assert expected.any()
    np.testing.assert_array_equal(actual, expected)
    # The embedded modules must not replace the current ones.
    assert sys.modules["bench"] is bench
    assert isinstance(current_model, Registry().load_model_class("popular"))


def test_no_target_checkpoint_with_different_source_is_steered_to_target(popular_fixture, tmp_path):
    """Steering lazily imports modules that the checkpoint does not embed, so it must run with the current source."""
    save_popular_checkpoint(popular_fixture, tmp_path, negate_scores=True)
    record = RunRecord(
        key="",
        dataset="demo",
        track="no-target",
        task="topic",
        model="popular",
        seed=1,
        profile="quick",
        card=popular_fixture.model_class.build_metadata(),
        data=RunData.from_name("demo", DataFolder.find(), "quick").metadata,
    )
    save_record(tmp_path, record)
    trained = bench.load(tmp_path, device="cpu")
    # The embedded source ranks the most frequent topic last. As it is in the path, no other topic is closer to it.
    target = trained.topics[trained.model.counts.argmax()]
    conversation = {"turns": [{"speaker": "user", "text": "hello", "topics": [target]}]}

    unsteered_topics = list(trained.next_topics(conversation)["topic"])
    actual = list(trained.next_topics(conversation | {"target": [target]})["topic"])
    assert target not in unsteered_topics
    assert actual == [target, *unsteered_topics[:-1]]


def test_error_from_embedded_source_is_current_bench_error():
    with pytest.raises(BenchError, match="Unknown profile"), checkpoint.build_format_1_importer():
        import_module("bench.settings").profile_named("none")


def test_format_1_checkpoint_retains_scores_and_tie_break_order(tmp_path):
    fixture = ModelFixture(Registry().load_model_class("copy"))
    topics = fixture.corpus.topics
    # The module and attribute names in this block are those of release 0.1.0.
    with checkpoint.build_format_1_importer():
        model_class = import_module("bench.models.popular").Copy
        model = model_class(model_class.settings_for("quick"), import_module("bench.adapter").Context())
        model.train(fixture.build_training_data())
        import_module("bench.runs.checkpoint").save_model(model, tmp_path / checkpoint.FORMAT_1_FILE, topics)
    loaded = checkpoint.load_checkpoint(tmp_path, "cpu")
    expected = fixture.compute_scores(fixture.get_trained_model(), fixture.build_queries())
    np.testing.assert_array_equal(predict_scores(loaded.model, fixture), expected)
    assert loaded.tie_break_order.tolist() == list(range(len(topics)))


def test_collect_modules_excludes_library_generated_module(tmp_path, monkeypatch):
    """torch-geometric generates such modules. An embedded one would shadow the library when the checkpoint loads."""
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    (tmp_path / "user_module.py").write_text("")
    (tmp_path / "generated.py").write_text("")
    with (importer := SnapshotImporter({}, tmp_path)):
        for name in ("colorsys", "user_module"):
            import_module(name)
        generated_module = module_from_spec(spec_from_file_location("colorsys.generated", tmp_path / "generated.py"))
        monkeypatch.setitem(sys.modules, generated_module.__name__, generated_module)
        assert list(importer.collect_modules()) == ["user_module"]


def restore_trained_model(fixture, model_class, **overrides):
    """Return the result of restoring the trained model of `fixture` as `model_class`, with setting `overrides`."""
    settings, data = fixture.build_settings(**overrides), fixture.build_training_data()
    return restore_topic_model(fixture.get_trained_model(), model_class, settings, RunContext(), data)


def test_restore_topic_model_reproduces_scores_without_training(dkrn_fixture, monkeypatch):
    stored_model = dkrn_fixture.get_trained_model()
    monkeypatch.delattr("bench.nn.trainer.Trainer.run_stage")
    restored_model = restore_trained_model(dkrn_fixture, dkrn_fixture.model_class)
    assert restored_model.network is not stored_model.network
    assert restored_model.curve == stored_model.curve
    np.testing.assert_array_equal(
        predict_scores(restored_model, dkrn_fixture), predict_scores(stored_model, dkrn_fixture)
    )


def test_restore_topic_model_returns_none_for_different_tensor_shapes(dkrn_fixture):
    routing_width = dkrn_fixture.build_settings().routing_width + 1
    assert restore_trained_model(dkrn_fixture, dkrn_fixture.model_class, routing_width=routing_width) is None


def test_restore_topic_model_returns_none_for_different_scores(dkrn_fixture):
    class NegatedModel(dkrn_fixture.model_class):
        def predict(self, queries):
            return -super().predict(queries).scores

    assert restore_trained_model(dkrn_fixture, NegatedModel) is None
