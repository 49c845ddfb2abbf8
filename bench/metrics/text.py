"""ROUGE-L, chrF and BERTScore. Each applies its standard library to the normalized reply and reference."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveInt

from bench.data.text.text_normalization import normalize_text
from bench.data.text.tokenization import tokenize_words
from bench.errors import BenchError, require_extra
from bench.scoring.interface import Metric, TurnOutput


def _normalize_pairs(turns: Sequence[TurnOutput]) -> list[tuple[str, str]]:
    """Return the normalized `(reply, reference)` of each of `turns`."""
    return [
        (normalize_text(turn.reply or "", turn.language), normalize_text(turn.reference, turn.language))
        for turn in turns
    ]


def _split_words(text: str, language: Any) -> list[str]:
    """Return the scorer's tokens of `text`, without punctuation."""
    return [word for word in tokenize_words(text, language) if any(map(str.isalnum, word))]


class RougeL(Metric):
    """The F-measure of the longest common subsequence, from `rouge-score`, without stemming."""

    name = "rouge-l"
    task = "reply"
    bounds = (0, 1)

    def score_turns(self, turns: Sequence[TurnOutput]) -> list[float]:
        with require_extra("metrics"):
            from rouge_score.rouge_scorer import RougeScorer
            from rouge_score.tokenizers import DefaultTokenizer

        # The library's own tokenizer deletes Chinese characters.
        chinese_tokenizer = SimpleNamespace(tokenize=partial(_split_words, language="zh"))
        scorer = RougeScorer(
            ["rougeL"], tokenizer=DefaultTokenizer() if turns[0].language == "en" else chinese_tokenizer
        )
        return [scorer.score(reference, reply)["rougeL"].fmeasure for reply, reference in _normalize_pairs(turns)]


class ChrF(Metric):
    """The sentence-level character n-gram F-score from `sacrebleu`, on its scale from 0 to 100."""

    name = "chrf"
    task = "reply"
    bounds = (0, 100)

    def score_turns(self, turns: Sequence[TurnOutput]) -> list[float]:
        with require_extra("metrics"):
            from sacrebleu.metrics import CHRF

        scorer = CHRF()
        return [scorer.sentence_score(reply, [reference]).score for reply, reference in _normalize_pairs(turns)]


class BertScoreSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    encoder: str | None = None
    """A Hugging Face encoder. The default is the library's: roberta-large, or bert-base-chinese."""
    layers: PositiveInt | None = None
    """The layer whose states are matched. The default is the library's choice for `encoder`."""


class BertScore(Metric):
    """The F1 of `bert-score`, without IDF weights or baseline rescaling. An empty text scores 0."""

    name = "bertscore"
    task = "reply"
    bounds = (-1, 1)

    def __init__(self, settings: BertScoreSettings) -> None:
        self.settings, self._scorers = settings, dict[str, Any]()

    def score_turns(self, turns: Sequence[TurnOutput]) -> list[float]:
        pairs = _normalize_pairs(turns)
        scores = {}
        if nonempty_pairs := list(dict.fromkeys(filter(all, pairs))):
            try:
                _, _, f1 = self._get_scorer(turns[0].language).score(*map(list, zip(*nonempty_pairs, strict=True)))
            except OverflowError:
                raise BenchError(
                    f"bert-score requires model_max_length in the tokenizer_config.json of {self.settings.encoder}. "
                    "Add it, or choose another bertscore.encoder."
                ) from None
            scores = dict(zip(nonempty_pairs, f1.tolist(), strict=True))
        return [scores.get(pair, 0) for pair in pairs]

    def _get_scorer(self, language: str) -> Any:
        """Return the library's scorer for `language`, which is loaded once."""
        from bench.nn.pretrained.hub import guard_model_loading

        with require_extra("metrics"):
            from bert_score import BERTScorer
            from bert_score.utils import lang2model, model2layers

        if language not in self._scorers:
            encoder = self.settings.encoder or lang2model[language]
            if not (layer_count := self.settings.layers or model2layers.get(encoder)):
                raise BenchError(f"bert-score has no default layer for {encoder}. Add --set bertscore.layers=N.")
            with guard_model_loading(encoder):
                self._scorers[language] = BERTScorer(encoder, layer_count, lang=language)
        return self._scorers[language]
