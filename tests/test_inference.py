from dataclasses import replace

import numpy as np
import pytest

from bench import BenchError, Model
from bench.data.corpus import SPLITS
from bench.data.examples import build_scored_examples, build_training_data
from bench.inference.input_permutation import INPUT_PERMUTERS, add_permuted_ranks, permute_input
from bench.model import RunContext
from bench.tasks import TASKS, TOPIC, get_task
from bench.testing import ModelFixture, ModelSuite


class SpyModel(Model):
    """Records each inference call in `calls`, as `(method name, argument)`."""

    name = "spy"
    tasks = ("topic", "reply")
    deterministic = True

    def train(self, data):
        self.topic_count, self.calls = len(data.topics), []

    def predict(self, queries):
        self.calls.append(("predict", queries))
        return np.tile(np.arange(self.topic_count), (len(queries), 1))

    def generate(self, queries, topics):
        self.calls.append(("generate", topics))
        return [""] * len(queries)

    def score_replies(self, queries, topics, candidates):
        self.calls.append(("score_replies", candidates))
        return np.zeros((len(queries), len(candidates[0])))


def run_inference(task, **method_overrides):
    """Train a `SpyModel` with `method_overrides` for `task`, and return `(model, examples, outputs)`."""
    fixture = ModelFixture(type("PatchedSpyModel", (SpyModel,), method_overrides))
    model, examples = fixture.train_model(task), fixture.build_examples(task)
    return model, examples, TASKS[task].run_inference(model, examples, fixture.corpus.topics)


def test_batches_contain_one_turn_per_dialogue_in_turn_order():
    model, examples, _ = run_inference("topic")
    last_turn_by_dialogue = {}
    for _, queries in model.calls:
        turn_ids = [query.id.rsplit(":", 1) for query in queries]
        assert len({dialogue for dialogue, _ in turn_ids}) == len(queries)
        assert all(int(turn) > last_turn_by_dialogue.get(dialogue, -1) for dialogue, turn in turn_ids)
        last_turn_by_dialogue |= {dialogue: int(turn) for dialogue, turn in turn_ids}
    assert sum(len(queries) for _, queries in model.calls) == len(examples)


def test_reply_is_generated_before_model_receives_references():
    model, _, _ = run_inference("reply")
    assert [method_name for method_name, _ in model.calls[:2]] == ["generate", "score_replies"]


def test_reply_is_conditioned_on_topic_model_predictions():
    model, _, _ = run_inference("reply")
    assert {method_name for method_name, _ in model.context.topic_fit.calls} == {"predict"}
    actual = {tuple(topics) for method_name, batch in model.calls if method_name == "generate" for topics in batch}
    assert actual == {tuple(range(model.topic_count - 1, model.topic_count - 6, -1))}


def test_reference_index_varies_between_candidate_lists():
    _, _, outputs = run_inference("reply")
    assert len({output.reference_rank for output in outputs}) > 3


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (lambda self, queries: np.zeros((len(queries), 3)), r"spy: predict returned shape \(4, 3\).*query \S+:\d"),
        (
            lambda self, queries: np.full((len(queries), self.topic_count), np.nan),
            r"spy: predict returned NaN for query \S+",
        ),
        (lambda self, queries: [["garden"]] * len(queries), "spy: predict must return numbers"),
        (lambda self, queries: None, "spy: predict returned shape"),
    ],
)
def test_invalid_scores_error_names_model_and_query(predict, message):
    with pytest.raises(BenchError, match=message):
        run_inference("topic", predict=predict)


def test_invalid_replies_error_names_model():
    with pytest.raises(BenchError, match="spy: generate must return a list of 4 strings"):
        run_inference("reply", generate=lambda self, queries, topics: ["one"])


def test_query_truncates_history_but_not_turn_topics():
    query = ModelFixture(SpyModel).build_queries()[-1]
    assert len(query.history) == min(7, len(query.turn_topics))
    assert len(query.turn_topics) == int(query.id.split(":")[-1])


def test_reply_losses_default_to_none():
    query = ModelFixture(SpyModel).build_queries()[-1]
    assert SpyModel(None, RunContext()).reply_losses([query], [[]], [""]) is None


def test_get_task_rejects_unknown_name():
    with pytest.raises(BenchError, match="Did you mean 'reply'"):
        get_task("replies")


def replace_turn_fields(dialogue, start_index, **fields):
    """Return a copy of `dialogue` with `fields` replaced in every turn from `start_index` on."""
    modified_turns = (replace(turn, **fields) for turn in dialogue.turns[start_index:])
    return replace(dialogue, turns=(*dialogue.turns[:start_index], *modified_turns))


@pytest.mark.parametrize("task", TASKS.values(), ids=list(TASKS))
def test_query_is_independent_of_current_and_later_turns(task):
    corpus = ModelFixture(SpyModel).corpus
    topics = corpus.topics[:1]
    for example in build_scored_examples(corpus, "test", "target", 7, task.example_filter):
        dialogue = replace_turn_fields(
            corpus.test[example.dialogue], example.turn, text="?", topics=topics, rejected=topics, labels=topics
        )
        dialogue = replace_turn_fields(dialogue, example.turn + 1, target=topics)
        modified_examples = build_scored_examples(
            replace(corpus, test=(dialogue,)), "test", "target", 7, task.example_filter
        )
        assert [modified.query for modified in modified_examples if modified.turn == example.turn] == [example.query]
        for later_query in (modified.query for modified in modified_examples if modified.turn > example.turn):
            assert later_query != example.query
            assert "?" in repr(later_query)


def test_no_target_track_inputs_are_independent_of_target():
    def build_model_inputs(corpus, track):
        data = build_training_data(corpus, track, 7)
        test_examples = build_scored_examples(corpus, "test", track, 7, TOPIC.example_filter)
        return data.train.examples, data.train.dialogues, data.valid.examples, data.valid.dialogues, test_examples

    corpus = ModelFixture(SpyModel).corpus
    splits = {
        name: tuple(replace_turn_fields(dialogue, 0, target=corpus.topics[:1]) for dialogue in corpus.split(name))
        for name in SPLITS
    }
    modified_corpus = replace(corpus, **splits)
    assert build_model_inputs(modified_corpus, "no-target") == build_model_inputs(corpus, "no-target")
    assert build_model_inputs(modified_corpus, "target") != build_model_inputs(corpus, "target")


INPUT_GETTERS = {
    "personas": lambda query: query.personas,
    "text": lambda query: [utterance.text for utterance in query.history],
    "path": lambda query: (query.turn_topics, query.rejected, [utterance.topics for utterance in query.history]),
    "target": lambda query: query.target,
}


@pytest.mark.parametrize("permuted_name", INPUT_PERMUTERS)
def test_permute_input_changes_only_named_input(permuted_name):
    examples = ModelFixture(SpyModel).build_examples()
    pairs = list(zip([example.query for example in examples], permute_input(examples, permuted_name), strict=True))
    for input_name, get_input in INPUT_GETTERS.items():
        change_flags = {get_input(original) != get_input(permuted) for original, permuted in pairs}
        assert change_flags == {input_name == permuted_name}
    for original, permuted in pairs:
        assert len(permuted.turn_topics) == len(original.turn_topics)
        assert (permuted.user, permuted.id) == (original.user, original.id)
        history_topics = tuple(utterance.topics for utterance in permuted.history)
        assert history_topics == permuted.turn_topics[-len(permuted.history) :]


class LastTopicModel(SpyModel):
    """Reads only the topic path."""

    def predict(self, queries):
        return np.eye(self.topic_count)[[(0, *query.path)[-1] for query in queries]]


@pytest.fixture(scope="module")
def reliance_sums():
    """The metric sums of `LastTopicModel` on the no-target track, with those for each permuted input."""
    fixture = ModelFixture(LastTopicModel)
    model, examples, corpus = fixture.train_model(), fixture.build_examples(track="no-target"), fixture.corpus
    outputs = TOPIC.run_inference(model, examples, corpus.topics)
    add_permuted_ranks(model, examples, corpus.topics, outputs)
    return TOPIC.compute_scores(corpus, corpus.test, examples, outputs)[0].sum()


def test_permutation_lowers_score_only_for_inputs_that_model_reads(reliance_sums):
    assert reliance_sums["hit@5/personas"] == reliance_sums["hit@5/text"] == reliance_sums["hit@5"]
    assert reliance_sums["hit@1/path"] < reliance_sums["hit@1"]


def test_permutation_skips_inputs_missing_from_data(reliance_sums):
    assert "hit@1/target" not in reliance_sums


class BatchLeakingModel(SpyModel):
    """Reads labels from the other queries in the batch."""

    def predict(self, queries):
        topic_counts = np.bincount([topic for query in queries for topic in query.path], minlength=self.topic_count)
        return np.tile(topic_counts, (len(queries), 1))


class UnseededModel(SpyModel):
    def train(self, data):
        self.scores = np.random.default_rng().random(len(data.topics))

    def predict(self, queries):
        return np.tile(self.scores, (len(queries), 1))


class NonEmptyPathModel(SpyModel):
    """Raises `IndexError` if a query's path is empty."""

    def predict(self, queries):
        return np.eye(self.topic_count)[[query.path[-1] for query in queries]]


@pytest.mark.parametrize(
    ("model_class", "test_name"),
    [
        (BatchLeakingModel, "test_scores_are_independent_of_batch"),
        (UnseededModel, "test_topic_training_is_reproducible"),
        (NonEmptyPathModel, "test_edge_cases_produce_finite_scores"),
    ],
)
def test_model_suite_detects_faulty_model(model_class, test_name):
    suite = type("Suite", (ModelSuite,), {"model": model_class})()
    with pytest.raises((AssertionError, IndexError)):
        getattr(suite, test_name)(ModelFixture(model_class))
