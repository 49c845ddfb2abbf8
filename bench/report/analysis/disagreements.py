"""Find the test turns that one result predicts correctly and another does not, with their text."""

from functools import cache, partial

import numpy as np
import pandas as pd

from bench.data.corpus import Corpus
from bench.report.results.groups import VariantResult
from bench.runs.storage.model_outputs import load_outputs
from bench.runs.storage.run_store import Run
from bench.scoring.model_output import ModelOutput
from bench.tasks import TOPIC

CONTEXT_TURN_COUNT, MIN_DISPLAYED_TOPICS = 3, 3
COLUMNS = ["right", "id", "context", "target", "labels", "a_topics", "b_topics", "a_seeds_right", "b_seeds_right"]


def find_disagreements(
    corpus: Corpus, result_a: VariantResult, result_b: VariantResult, cutoff: int, count: int
) -> tuple[pd.DataFrame, str]:
    """Return a frame with `COLUMNS` of up to `count` turns per direction, and a sentence with the total counts.

    The turns of one direction come from distinct dialogues. A result is correct on a turn if, in most of its seeds, a
    label is among its top `cutoff` topics, and incorrect if in most seeds none is. Turns are sorted by descending
    agreement among the seeds, and ties have a fixed random order.
    """
    get_examples = cache(partial(TOPIC.build_examples, corpus, "test", result_a.record.track, CONTEXT_TURN_COUNT))

    def load_scored_outputs(run: Run) -> list[ModelOutput]:
        """Return the model outputs of `run` for the dialogues that its scores include."""
        pairs = zip(
            get_examples(run.record.test_dialogues), load_outputs(run.directory, run.record, corpus), strict=True
        )
        return [output for example, output in pairs if example.dialogue in run.scores.index]

    examples, outputs = (
        get_examples(result_a.test_dialogues),
        {result: [*map(load_scored_outputs, result.runs)] for result in (result_a, result_b)},
    )
    hits = {
        result: np.array([[min(output.ranks) <= cutoff for output in seed_outputs] for seed_outputs in outputs[result]])
        for result in (result_a, result_b)
    }
    hit_rates = {result: hits[result].mean(axis=0) for result in (result_a, result_b)}
    shuffled_indices, rows, totals = np.random.default_rng(0).permutation(len(examples)), [], []
    for correct, incorrect in ((result_a, result_b), (result_b, result_a)):
        indices = shuffled_indices[
            (hit_rates[correct][shuffled_indices] > 0.5) & (hit_rates[incorrect][shuffled_indices] < 0.5)
        ]
        totals.append(f"only {correct.name} on {len(indices):,}")
        index_by_dialogue: dict[int, int] = {}
        for index in indices[np.argsort((hit_rates[incorrect] - hit_rates[correct])[indices], kind="stable")]:
            index_by_dialogue.setdefault(examples[index].dialogue, index)
        for index in list(index_by_dialogue.values())[:count]:
            query, turn = examples[index].query, corpus.test[examples[index].dialogue].turns[examples[index].turn]
            representative_outputs = [
                outputs[result][np.argmax(hits[result][:, index] == (result is correct))][index]
                for result in (result_a, result_b)
            ]
            topics = [
                [corpus.topics[topic] for topic in output.topics[: max(cutoff, MIN_DISPLAYED_TOPICS)]]
                for output in representative_outputs
            ]
            context, target = (
                [f"{utterance.speaker}: {utterance.text}" for utterance in query.history],
                [corpus.topics[topic] for topic in query.target],
            )
            seed_hit_counts = [f"{hits[result][:, index].sum()}/{len(result.runs)}" for result in (result_a, result_b)]
            rows.append([correct.name, query.id, context, target, list(turn.labels), *topics, *seed_hit_counts])
    summary = f"Of {len(examples):,} turns, correct within the top {cutoff} in most seeds: {', '.join(totals)}."
    return pd.DataFrame(rows, columns=COLUMNS), summary
