"""A plugin with a synthetic dataset. Its topics are towns on a line, and each reply names the next town on a route."""

import random

import numpy as np

import bench

TOWNS = ("arden", "brill", "corby", "dent", "elland", "frome", "goole", "hythe")
NO_TARGET_INDEX = len(TOWNS)


def generate_dialogue(seed):
    rng = random.Random(seed)
    start_index, target_index = rng.sample(range(len(TOWNS)), 2)
    turns = [
        bench.Turn("user", f"trip {seed} begins in {TOWNS[start_index]}", (TOWNS[start_index],)),
        bench.Turn("guide", "welcome"),
        bench.Turn("user", "where do we go"),
    ]
    step = 1 if target_index > start_index else -1
    for town in (TOWNS[index] for index in range(start_index + step, target_index + step, step)):
        turns.append(bench.Turn("guide", f"next comes {town}", (town,), (), (town,), True, (TOWNS[target_index],)))
        turns.append(bench.Turn("user", f"fine, that was mile {rng.randrange(50)}"))
    return bench.Dialogue(f"trip-{seed}", tuple(turns))


class RouteDataset(bench.Dataset):
    name, synthetic, headline_track = "route", True, "target"

    def read(self, directory):
        dialogues = tuple(map(generate_dialogue, range(330)))
        return bench.Corpus("en", TOWNS, dialogues[:290], dialogues[290:300], dialogues[300:])


class TargetAwareModel(bench.Model):
    """Counts topic transitions, conditioned on the previous topic and the target."""

    name, tasks, deterministic = "target-aware", ("topic", "reply"), True

    def get_context_key(self, query):
        return query.path[-1], query.target[0] if query.target else NO_TARGET_INDEX

    def train(self, data):
        self.transition_counts = np.zeros((len(TOWNS), len(TOWNS) + 1, len(TOWNS)))
        for example in data.train.topic_examples:
            self.transition_counts[(*self.get_context_key(example.query), example.labels[0])] += 1

    def predict(self, queries):
        return np.array([self.transition_counts[self.get_context_key(query)] for query in queries])

    def generate(self, queries, topics):
        return [f"next comes {TOWNS[topic_ids[0]]}" for topic_ids in topics]


class TargetAgnosticModel(TargetAwareModel):
    """Counts topic transitions, conditioned only on the previous topic."""

    name = "target-agnostic"

    def get_context_key(self, query):
        return query.path[-1], NO_TARGET_INDEX
