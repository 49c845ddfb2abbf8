"""Assigns topics to a new turn, in self-play or chat, consistently with the dataset's annotations."""

import inspect
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from bench.data.cache import load_cached_value
from bench.data.corpus import Corpus, Dialogue, Turn
from bench.data.dataset import DataFolder, Dataset
from bench.data.keywords import KeywordExtractor
from bench.data.load import is_built_in, wrap_plugin_errors
from bench.data.tagging.classifier import TopicClassifier, train_classifier
from bench.errors import BenchError


class Tagger(BaseModel):
    """Assigns topics to a turn with a keyword extractor or a classifier. Checkpoints store its fields as JSON."""

    rule: Annotated[KeywordExtractor | TopicClassifier, Field(discriminator="kind")]
    unlisted: tuple[str, ...] = ()
    """The keywords outside the topic list. They count towards the extractor's `limit`, and are then dropped."""
    speakers: tuple[str, str] = ("user", "bot")
    """The most frequent pair in the training split of the speaker who is replied to and the speaker who replies."""
    agreement: dict[str, float] = {}
    """The agreement with the validation split. `turns` is the exact-match rate, `f1` is the micro-averaged F1, and
    `found` and `annotated` are the mean numbers of predicted and annotated topics in a turn. Topics outside the topic
    list are excluded, because models never receive them."""

    def tag_turn(self, text: str, speaker: str, previous_turns: Sequence[Turn]) -> tuple[str, ...]:
        """Return the topics of a turn with `text` and `speaker` that follows `previous_turns`."""
        if isinstance(self.rule, TopicClassifier):
            return self.rule(text, speaker, previous_turns)
        return tuple(keyword for keyword in self.rule(text) if keyword not in self._unlisted_set)

    @cached_property
    def _unlisted_set(self) -> frozenset[str]:
        return frozenset(self.unlisted)


def get_dataset_tagger(dataset: Dataset, corpus: Corpus, data_directory: DataFolder) -> Tagger:
    """Return the tagger of `dataset`, cached for a built-in reader. `corpus` must be complete, not a preview subset."""
    if not is_built_in(dataset):
        with wrap_plugin_errors(dataset):
            extractor = dataset.keyword_rule(corpus)
        if not isinstance(extractor, KeywordExtractor | None):
            raise BenchError(
                f"`keyword_rule` of {dataset.name} returned a {type(extractor).__name__}. Return what "
                "bench.data.keywords.keyword_extractor returns, or None."
            )
        return _build_tagger(extractor, corpus)

    def build_tagger_json() -> str:
        return _build_tagger(dataset.keyword_rule(corpus), corpus).model_dump_json()

    reader_path, options = Path(inspect.getfile(type(dataset))), (corpus.fingerprint, corpus.notices)
    return Tagger.model_validate_json(
        load_cached_value(f"{dataset.name}-tagger", [reader_path], Path(__file__), build_tagger_json, options)
    )


def _build_tagger(extractor: KeywordExtractor | None, corpus: Corpus) -> Tagger:
    """Return a tagger that uses `extractor`, or a classifier trained on `corpus` if `extractor` is None."""
    topic_set = set(corpus.topics)
    unlisted = tuple(word for word in extractor.frequencies if word not in topic_set) if extractor else ()
    tagger = Tagger(rule=extractor or train_classifier(corpus), unlisted=unlisted)
    exchanges = (pair for dialogue in corpus.train for pair in pairwise(dialogue.turns) if pair[1].is_reply)
    speaker_pair_counts = Counter(
        (previous.speaker, reply.speaker) for previous, reply in exchanges if previous.speaker != reply.speaker
    )
    tagger.speakers = max(speaker_pair_counts, key=speaker_pair_counts.__getitem__, default=tagger.speakers)
    tagger.agreement = _measure_agreement(tagger, corpus.valid, topic_set)
    return tagger


def _measure_agreement(tagger: Tagger, dialogues: Sequence[Dialogue], topic_set: set[str]) -> dict[str, float]:
    """Return the value of `Tagger.agreement` on `dialogues`.

    The previous turns have predicted topics, as in self-play and chat, so the tagger's errors propagate.
    """
    pairs = []
    for dialogue in dialogues:
        tagged_turns: list[Turn] = []
        for turn in dialogue.turns:
            tagged_turns.append(Turn(turn.speaker, turn.text, tagger.tag_turn(turn.text, turn.speaker, tagged_turns)))
            pairs.append((set(tagged_turns[-1].topics), topic_set.intersection(turn.topics)))
    predicted_count, annotated_count = (sum(map(len, topic_sets)) for topic_sets in zip(*pairs, strict=True))
    return {
        "turns": sum(predicted == annotated for predicted, annotated in pairs) / len(pairs),
        "f1": (
            2 * sum(len(predicted & annotated) for predicted, annotated in pairs) / (predicted_count + annotated_count)
            if predicted_count + annotated_count
            else 1.0
        ),
        "found": predicted_count / len(pairs),
        "annotated": annotated_count / len(pairs),
    }
