"""A logistic regression, trained on a dataset's annotations, that classifies a turn's candidate topics.

Checkpoints store the weights by feature name, so features may be added, but a feature's meaning must never change.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Literal

import numpy as np
from pydantic import BaseModel

from bench.data.corpus import Corpus, Dialogue, Language, Turn
from bench.data.text.mention_index import Mention, MentionIndex, split_units

MAX_TRAINING_TURNS = 30_000
"""The approximate limit on training turns. More turns increase the training time and barely change the result."""
MAX_FEATURES = 15_000
MAX_TRIGGERS = 3_000
MIN_TRIGGER_COUNT = 3
"""The minimum number of turns in which a trigger term co-occurs with its topic while the topic is not mentioned."""
MIN_TRIGGER_FRACTION = 0.3
"""The same minimum, as a fraction of the turns that contain the term."""
L2_PENALTY = 0.5


class TopicClassifier(BaseModel):
    """Selects a turn's topics from its candidates. Checkpoints store its fields.

    A candidate is a topic that the turn mentions or contains a trigger term of, or a topic of the last two turns.
    """

    kind: Literal["annotator"] = "annotator"
    language: Language
    names: tuple[str, ...]
    """The topic list."""
    fewest: int
    """The minimum number of topics in a training turn."""
    most: int
    """The maximum number of topics in a training turn."""
    cues: dict[str, str] = {}
    """A mapping from each trigger term to the topic that it indicates."""
    weights: dict[str, float] = {}
    """The regression weight of each feature, by feature name."""

    def __call__(self, text: str, speaker: str, previous_turns: Sequence[Turn]) -> tuple[str, ...]:
        """Return the candidates with a probability above 0.5, with mentioned topics first, in order of mention.

        At most `most` candidates are returned, and the top `fewest` are returned regardless of their probability.
        """
        logits = {
            topic: sum(self.weights.get(feature, 0.0) for feature in features)
            for topic, features in self.extract_candidate_features(text, speaker, previous_turns).items()
        }
        top_topics = sorted(logits, key=lambda topic: -logits[topic])[: self.most]
        return tuple(
            topic
            for topic in logits
            if topic in top_topics[: self.fewest] or (topic in top_topics and logits[topic] > 0)
        )

    def extract_candidate_features(
        self, text: str, speaker: str, previous_turns: Sequence[Turn]
    ) -> dict[str, list[str]]:
        """Return a mapping from each candidate topic of the turn to the names of its active features."""
        text_units, mentions = split_units(text, self.language), self.mention_index.find_mentions(text)
        mentions_by_topic: dict[str, list[Mention]] = defaultdict(list)
        for mention in mentions:
            mentions_by_topic[mention.topic].append(mention)
        trigger_counts = Counter(self.cues[term] for term in _extract_terms(text, self.language) if term in self.cues)
        topic_ages = {
            topic: len(previous_turns) - turn_index
            for turn_index, turn in enumerate(previous_turns)
            for topic in turn.topics
        }
        recent_topics = [topic for turn in previous_turns[-2:] for topic in turn.topics if topic in self._topic_set]
        new_topics = [topic for topic in mentions_by_topic if topic not in topic_ages]
        new_topic_summary = f"{min(len(new_topics), 3)} {any(topic not in topic_ages for topic in trigger_counts)}"
        last_turn_mentions = self.mention_index.find_topics(previous_turns[-1].text) if previous_turns else ()
        features_by_topic = {}
        for topic in dict.fromkeys([*mentions_by_topic, *recent_topics, *trigger_counts]):
            mention_status = "said" if topic in mentions_by_topic else "unsaid"
            state = f"{mention_status} {min(topic_ages.get(topic, 0), 4)}"
            features = [
                state,
                f"topic {mention_status} {topic}",
                f"topic {state} {topic}",
                f"speaker {state} {speaker}",
                f"turn {state} {min(len(previous_turns), 12)}",
                f"cues {state} {min(trigger_counts[topic], 4)}",
                f"rivals {state} {new_topic_summary}",
                f"last turn {state} {min(len(previous_turns[-1].topics), 2) if previous_turns else 0} {speaker}",
            ]
            if topic in mentions_by_topic:
                features += _extract_mention_features(mentions_by_topic[topic], mentions, text_units)
            if topic in new_topics:
                features.append(f"fresh after {min(len(new_topics) - new_topics.index(topic), 4)}")
            if topic in last_turn_mentions:
                features.append(f"echo {state}")
            features_by_topic[topic] = features
        return features_by_topic

    @cached_property
    def mention_index(self) -> MentionIndex:
        return MentionIndex(self.names, self.language)

    @cached_property
    def _topic_set(self) -> frozenset[str]:
        return frozenset(self.names)


def train_classifier(corpus: Corpus) -> TopicClassifier:
    """Return a classifier that is trained only on the training split of `corpus`."""
    topic_counts = [len(set(turn.topics)) for dialogue in corpus.train for turn in dialogue.turns]
    turns = list(_iter_turns_with_history(corpus.train[:: 1 + len(topic_counts) // MAX_TRAINING_TURNS]))
    classifier = TopicClassifier(
        language=corpus.language, names=corpus.topics, fewest=min(topic_counts), most=max(topic_counts)
    )
    classifier.cues = _find_trigger_terms([turn for turn, _ in turns], classifier)
    feature_rows, labels = [], []
    for turn, previous_turns in turns:
        for topic, features in classifier.extract_candidate_features(turn.text, turn.speaker, previous_turns).items():
            feature_rows.append(features)
            labels.append(topic in turn.topics)
    classifier.weights = _fit_logistic_regression(feature_rows, np.array(labels, dtype=float))
    return classifier


def _iter_turns_with_history(dialogues: Iterable[Dialogue]) -> Iterator[tuple[Turn, Sequence[Turn]]]:
    """Yield each turn of `dialogues` with the turns that precede it."""
    return ((turn, dialogue.turns[:index]) for dialogue in dialogues for index, turn in enumerate(dialogue.turns))


def _extract_mention_features(
    topic_mentions: Sequence[Mention], all_mentions: Sequence[Mention], text_units: Sequence[str]
) -> list[str]:
    """Return the position and context features of one topic's mention.

    The mention is the last of `topic_mentions` that is not nested in a longer mention, or else the last of them all.
    """
    longer_mentions = [
        other for other in all_mentions if other.end - other.start > topic_mentions[0].end - topic_mentions[0].start
    ]
    unnested_mentions = [
        mention
        for mention in topic_mentions
        if not any(other.start <= mention.start and mention.end <= other.end for other in longer_mentions)
    ]
    end, start, topic = (unnested_mentions or topic_mentions)[-1]
    left_context, right_context = text_units[max(0, start - 2) : start], text_units[end : end + 2]
    return [
        f"whole {min(len(unnested_mentions), 3)}",
        f"length {min(end - start, 4)}",
        f"place {4 * start // len(text_units)}",
        f"before {' '.join(left_context[-1:])}",
        f"two before {' '.join(left_context)}",
        f"after {' '.join(right_context[:1])}",
        f"two after {' '.join(right_context)}",
        f"topic after {topic} {' '.join(right_context[:1])}",
        f"topic before {topic} {' '.join(left_context[-1:])}",
    ]


def _extract_terms(text: str, language: Language) -> Iterable[str]:
    """Return the distinct terms of `text`: its words in English, or its character bigrams in Chinese."""
    text_units = split_units(text, language)
    return dict.fromkeys(text_units if language == "en" else map(str.__add__, text_units, text_units[1:]))


def _find_trigger_terms(turns: Sequence[Turn], classifier: TopicClassifier) -> dict[str, str]:
    """Return a mapping from each trigger term in `turns` to the unmentioned topic that it co-occurs with most."""
    topic_set = set(classifier.names)
    term_counts: Counter[str] = Counter()
    pair_counts: Counter[tuple[str, str]] = Counter()
    for turn in turns:
        terms, mentioned_topics = (
            list(_extract_terms(turn.text, classifier.language)),
            classifier.mention_index.find_topics(turn.text),
        )
        term_counts.update(terms)
        pair_counts.update((term, topic) for topic in turn.topics if topic not in mentioned_topics for term in terms)
    triggers: dict[str, str] = {}
    for (term, topic), count in pair_counts.most_common():
        if (
            topic in topic_set
            and count >= max(MIN_TRIGGER_COUNT, MIN_TRIGGER_FRACTION * term_counts[term])
            and len(triggers) < MAX_TRIGGERS
        ):
            triggers.setdefault(term, topic)
    return triggers


def _fit_logistic_regression(feature_rows: Sequence[Sequence[str]], labels: np.ndarray) -> dict[str, float]:
    """Return the L2-regularized weights of the most frequent features. `labels` is binary, of shape `[rows]`."""
    from scipy.optimize import minimize
    from scipy.sparse import csr_array
    from scipy.special import expit

    feature_names = [
        name for name, count in Counter(chain.from_iterable(feature_rows)).most_common(MAX_FEATURES) if count > 1
    ]
    if not feature_names:
        return {}
    columns = {name: column for column, name in enumerate(feature_names)}
    cells = [(row, columns[name]) for row, names in enumerate(feature_rows) for name in names if name in columns]
    matrix = csr_array((np.ones(len(cells)), tuple(np.array(cells).T)), shape=(len(feature_rows), len(feature_names)))

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the regularized negative log-likelihood and its gradient, of shape `[features]`."""
        logits = matrix @ weights
        loss = (np.logaddexp(0, logits) - labels * logits).sum() + L2_PENALTY * (weights**2).sum()
        return loss, matrix.T @ (expit(logits) - labels) + 2 * L2_PENALTY * weights

    fitted_weights = minimize(compute_loss_and_gradient, np.zeros(len(feature_names)), jac=True, method="L-BFGS-B").x
    return {name: round(float(weight), 2) for name, weight in zip(feature_names, fitted_weights, strict=True)}
