"""Detects whether a user's text is English or Chinese, the two languages with tokenizers, taggers and encoders."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from bench.data.corpus import Language
from bench.data.readers.field_mapping import ParseDiagnostics
from bench.errors import BenchError

_CHINESE_CHARACTER = re.compile("[\u4e00-\u9fff]")
_LATIN_WORD = re.compile("[A-Za-z]+")
_WORD = re.compile(r"\b[^\W\d_]{3,}\b")
_COMMON_WORDS = "the and you that have what like are with for this your how not but about they would from"
_SUPPORTED_MESSAGE = "Only English and Chinese are supported"


def detect_language(
    texts: Sequence[str], dataset_name: object, needs_tagger: bool, diagnostics: ParseDiagnostics
) -> Language:
    """Return the language of `texts`, or raise `BenchError` if it is unsupported.

    Another language in Latin script is treated as English, with a notice in `diagnostics`, unless `needs_tagger`.
    """
    sample = " ".join(texts[:: len(texts) // 10_000 + 1])
    script_counts = _count_letters_by_script(sample)
    unsupported_counts = Counter(
        {script: count for script, count in script_counts.items() if script not in ("LATIN", "CJK")}
    )
    if unsupported_counts.total() > script_counts.total() / 5:
        script = unsupported_counts.most_common(1)[0][0].title()
        script = {"Hiragana": "Japanese", "Katakana": "Japanese", "Hangul": "Korean"}.get(script, script)
        raise BenchError(f"{dataset_name}: much of the text is in {script} script. {_SUPPORTED_MESSAGE}.")
    if len(_CHINESE_CHARACTER.findall(sample)) > len(_LATIN_WORD.findall(sample)):
        return "zh"
    if not _is_english(sample):
        if needs_tagger:
            raise BenchError(
                f"{dataset_name}: the text does not look like English, so keywords cannot be extracted. "
                f"{_SUPPORTED_MESSAGE}; another language in Latin script can be run if its turns have `topics`."
            )
        diagnostics.add_notice(f"The text does not look like English, but is treated as English. {_SUPPORTED_MESSAGE}.")
    return "en"


def _count_letters_by_script(text: str) -> Counter[str]:
    """Return the letter count of each script in `text`. A letter's script is the first word of its Unicode name."""
    script_counts: Counter[str] = Counter()
    for character, count in Counter(unicodedata.normalize("NFKC", text)).items():
        if character.isalpha():
            script_counts[re.split("[ -]", unicodedata.name(character, "CJK"))[0]] += count
    return script_counts


def _is_english(text: str) -> bool:
    """Return whether at least 10% of the words are in `_COMMON_WORDS`, or at least 50% are in the English lexicon.

    The second test accepts terse text such as search queries. A text with fewer than 5 distinct words is accepted.
    """
    counts = Counter(_WORD.findall(text.lower()))
    if len(counts) < 5 or sum(counts[word] for word in _COMMON_WORDS.split()) >= counts.total() / 10:
        return True
    from lemminflect import getAllLemmas

    top_counts = dict(counts.most_common(2_000))
    return sum(count for word, count in top_counts.items() if getAllLemmas(word)) >= sum(top_counts.values()) / 2
