"""The reply metrics: per-dialogue sums, and the corpus-level diversity of the replies."""

import math
from collections import Counter
from collections.abc import Sequence, Set
from functools import lru_cache

import pandas as pd

from bench.data.corpus import Corpus, Dialogue, Language
from bench.data.examples import Example
from bench.data.text.text_normalization import normalize_text
from bench.data.text.tokenization import contains_topic, tokenize_words
from bench.scoring.interface import Metric, TurnOutput, apply_weights, build_turn_outputs
from bench.scoring.metrics import CUTOFFS
from bench.scoring.model_output import ModelOutput, sum_by_dialogue

BLEU_NAMES = ("bleu-1", "bleu-2", "bleu-2-only")
_WEIGHT_COLUMNS = {"rare_f1": "rare_replies", "topic_rate": "topic_replies"}
_CACHED_TURN_COUNT = 2**16
"""Several metrics tokenize the same turns."""


def score_replies(
    corpus: Corpus, dialogues: Sequence[Dialogue], examples: Sequence[Example], outputs: Sequence[ModelOutput]
) -> tuple[pd.DataFrame, dict[str, float]]:
    """Return the per-dialogue sums of the reply metrics, and the corpus-level diversity metrics.

    `dialogues` is the split that `examples` come from. `corpus` provides the language and the training text.
    """
    turns = build_turn_outputs(corpus, dialogues, examples, outputs)
    columns: dict[str, object] = {
        "replies": 1,
        "words": [len(_tokenize_normalized(turn.reference, corpus.language)) for turn in turns],
    }
    metrics = [*map(Bleu, BLEU_NAMES), RareF1(find_frequent_words(corpus)), TopicRate()]
    for metric in metrics:
        sums, weights = apply_weights(metric.score_turns(turns), metric.weigh_turns(turns))
        columns |= {metric.name: sums, _WEIGHT_COLUMNS.get(metric.name, "replies"): weights}
    rows = pd.DataFrame(map(_compute_likelihood_scores, outputs), index=range(len(outputs))).assign(**columns)
    replies = [_tokenize_normalized(output.reply or "", corpus.language) for output in outputs]
    totals = {f"distinct-{n}": compute_distinct_ratio(replies, n) for n in (1, 2)}
    totals["distinct_replies"] = len(set(replies)) / len(replies)
    return sum_by_dialogue(rows, examples, len(dialogues)), totals


def compute_bleu(reply: Sequence[str], reference: Sequence[str]) -> dict[str, float]:
    """Return the unsmoothed sentence-level BLEU scores of `reply`, by metric name. An empty reply scores 0."""
    brevity_penalty = math.exp(min(0, 1 - len(reference) / len(reply))) if reply else 0
    unigram_precision, bigram_precision = (_compute_ngram_precision(reply, reference, n) for n in (1, 2))
    return {
        "bleu-1": brevity_penalty * unigram_precision,
        "bleu-2": brevity_penalty * math.sqrt(unigram_precision * bigram_precision),
        "bleu-2-only": brevity_penalty * bigram_precision,
    }


def compute_distinct_ratio(replies: Sequence[Sequence[str]], n: int) -> float:
    """Return the ratio of distinct `n`-grams to all `n`-grams in `replies`. No `n`-gram spans two replies."""
    ngrams = [ngram for reply in replies for ngram in _list_ngrams(reply, n)]
    return len(set(ngrams)) / max(len(ngrams), 1)


_compute_turn_bleu = lru_cache(maxsize=_CACHED_TURN_COUNT)(compute_bleu)


@lru_cache(maxsize=1)
def find_frequent_words(corpus: Corpus) -> frozenset[str]:
    """Return the most frequent words, which together account for half of the training tokens."""
    texts = (turn.text for dialogue in corpus.train for turn in dialogue.turns)
    counts = Counter(word for text in texts for word in _tokenize_normalized(text, corpus.language))
    frequent_words, remaining_count = [], counts.total() / 2
    for word in sorted(counts, key=lambda word: (-counts[word], word)):
        if remaining_count <= 0:
            break
        frequent_words.append(word)
        remaining_count -= counts[word]
    return frozenset(frequent_words)


def compute_rare_f1(reply: Sequence[str], reference: Sequence[str], frequent_words: Set[str]) -> float | None:
    """Return the word-level F1 of `reply` without `frequent_words`, or None if `reference` has no other word."""
    reply_counts, reference_counts = (
        Counter(word for word in text if word not in frequent_words) for text in (reply, reference)
    )
    f1 = 2 * (reply_counts & reference_counts).total() / max(reply_counts.total() + reference_counts.total(), 1)
    return f1 if reference_counts else None


class Bleu(Metric):
    """One of the sentence-level BLEU scores in `BLEU_NAMES`."""

    task = "reply"

    def __init__(self, name: str) -> None:
        self.name = name

    def score_turns(self, turns: Sequence[TurnOutput]) -> list[float]:
        return [_compute_turn_bleu(*_tokenize_pair(turn))[self.name] for turn in turns]


class RareF1(Metric):
    """Word F1 without `frequent_words`. A turn whose reference has no other word is excluded."""

    name = "rare_f1"
    task = "reply"

    def __init__(self, frequent_words: Set[str]) -> None:
        self.frequent_words = frequent_words

    def score_turns(self, turns: Sequence[TurnOutput]) -> list[float | None]:
        return [compute_rare_f1(*_tokenize_pair(turn), self.frequent_words) for turn in turns]


class TopicRate(Metric):
    """Whether the reply mentions a label. A turn without labels is excluded."""

    name = "topic_rate"
    task = "reply"

    def score_turns(self, turns: Sequence[TurnOutput]) -> list[float | None]:
        def mentions_label(turn: TurnOutput) -> bool:
            text, language = normalize_text(turn.reply or "", turn.language), turn.language
            return any(contains_topic(text, normalize_text(label, language), language) for label in turn.labels)

        return [mentions_label(turn) if turn.labels else None for turn in turns]


def _compute_likelihood_scores(output: ModelOutput) -> dict[str, float]:
    """Return the loss and the retrieval scores of one turn, if the model gave them."""
    row = {}
    if output.loss is not None:
        row["ppl"] = output.loss
    if output.reference_rank is not None:
        row |= {f"recall@{k}": int(output.reference_rank <= k) for k in CUTOFFS}
        row["reply_mrr"] = 1 / output.reference_rank
    return row


def _tokenize_pair(turn: TurnOutput) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return _tokenize_normalized(turn.reply or "", turn.language), _tokenize_normalized(turn.reference, turn.language)


@lru_cache(maxsize=_CACHED_TURN_COUNT)
def _tokenize_normalized(text: str, language: Language) -> tuple[str, ...]:
    return tokenize_words(normalize_text(text, language), language)


def _list_ngrams(tokens: Sequence[str], n: int) -> list[tuple[str, ...]]:
    return list(zip(*(tokens[start:] for start in range(n)), strict=False))


def _compute_ngram_precision(reply: Sequence[str], reference: Sequence[str], n: int) -> float:
    """Return the clipped `n`-gram precision of `reply`."""
    reply_counts = Counter(_list_ngrams(reply, n))
    return (reply_counts & Counter(_list_ngrams(reference, n))).total() / max(reply_counts.total(), 1)
