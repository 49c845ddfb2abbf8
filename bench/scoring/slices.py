"""Slices of the test labels, defined on per-label attributes that contain no dataset text."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from bench.data.corpus import Corpus

MIN_FREQUENT_COUNT = 10
"""The minimum number of training turns with a topic for the `often` slice."""


@dataclass(frozen=True)
class Slice:
    """A named subset of the test labels."""

    name: str
    title: str
    compute_mask: Callable[[pd.DataFrame], pd.Series]
    """Maps the table of `build_label_attributes` to a mask of the labels in the slice."""


ALL = Slice("all", "All labels", lambda labels: labels.turn >= 0)
IN_TARGET = Slice("target", "In the target", lambda labels: labels.in_target == 1)
OUTSIDE_TARGET = Slice("outside-target", "Outside the target", lambda labels: labels.in_target == 0)
SLICES = (
    ALL,
    IN_TARGET,
    OUTSIDE_TARGET,
    Slice("path", "On the path", lambda labels: (labels.in_target == 0) & (labels.on_path == 1)),
    Slice("new", "New to the dialogue", lambda labels: (labels.in_target == 0) & (labels.on_path == 0)),
    Slice("never", "Never in training", lambda labels: labels.in_training == 0),
    Slice("rarely", "Rarely in training", lambda labels: labels.in_training.between(1, MIN_FREQUENT_COUNT - 1)),
    Slice("often", "Often in training", lambda labels: labels.in_training >= MIN_FREQUENT_COUNT),
    Slice("early", "Early turns", lambda labels: 2 * labels.turn < labels.turns),
    Slice("late", "Late turns", lambda labels: 2 * labels.turn >= labels.turns),
    Slice("seen-user", "Seen user", lambda labels: labels.user_seen == 1),
    Slice("unseen-user", "Unseen user", lambda labels: labels.user_seen == 0),
)


def build_label_attributes(corpus: Corpus) -> pd.DataFrame:
    """Return a table with one row for each test label, in the order of `ModelOutput.ranks`.

    The table is the same on every track. `user_seen` is -1 if the dialogue has no user id.
    """
    training_counts = Counter(
        topic for dialogue in corpus.train for turn in dialogue.turns for topic in {*turn.topics, *turn.labels}
    )
    training_users = {dialogue.user for dialogue in corpus.train}
    rows = []
    for dialogue_index, dialogue in enumerate(corpus.test):
        user_seen = -1 if dialogue.user is None else dialogue.user in training_users
        path: set[str] = set()
        for turn_index, turn in enumerate(dialogue.turns):
            turn_columns = dialogue_index, turn_index, len(dialogue.turns)
            rows += [
                (*turn_columns, label in turn.target, label in path, training_counts[label], user_seen)
                for label in turn.labels
            ]
            path.update(turn.topics)
    columns = ["dialogue", "turn", "turns", "in_target", "on_path", "in_training", "user_seen"]
    return pd.DataFrame(rows, columns=columns).astype(int)
