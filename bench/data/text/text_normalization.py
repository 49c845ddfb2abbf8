"""Text normalization for scoring, so that typography does not affect a score. Models receive the original text."""

import re
import unicodedata

from bench.data.corpus import Language

_PUNCTUATION_TABLE = str.maketrans(
    dict.fromkeys("‘’‚‛ʼ′´`｀", "'")
    | dict.fromkeys("“”„‟″「」『』｢｣", '"')
    | dict.fromkeys("‐‑‒–—―−", "-")
    | dict.fromkeys("。｡", ".")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u2060\ufeff")  # Invisible characters are deleted.
)
_SPLIT_CONTRACTION = re.compile(r"(?<=\w) ?' ?(?=(?:s|t|m|d|re|ve|ll)\b)")
_SPACE_OUTSIDE_LATIN = re.compile("(?<![a-z0-9]) | (?![a-z0-9])")
_ELLIPSIS = re.compile(r"\.{2,}")
_FULL_STOP = re.compile(r"(?<![0-9])\.|\.(?![0-9])")


def normalize_text(text: str, language: Language) -> str:
    """Return `text` in lowercase NFKC, with canonical punctuation and whitespace for `language`."""
    # Translate before NFKC, which would convert an acute accent that is used as an apostrophe into a space.
    text = " ".join(unicodedata.normalize("NFKC", text.translate(_PUNCTUATION_TABLE)).lower().split())
    if language == "en":
        return _SPLIT_CONTRACTION.sub("'", text)
    # jieba treats "." as part of a word, so a full stop is converted to its Chinese form.
    return _FULL_STOP.sub("。", _ELLIPSIS.sub("…", _SPACE_OUTSIDE_LATIN.sub("", text)))
