"""Parses ParlAI's two text formats: numbered lines, as in Persona-Chat, and `text:...<TAB>labels:...` fields."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from bench.data.corpus import Dialogue, Turn
from bench.errors import BenchError

FIRST_SPEAKER, SECOND_SPEAKER = "first", "second"
_SPEAKER_BY_PERSONA_PREFIX = {"your persona:": SECOND_SPEAKER, "partner's persona:": FIRST_SPEAKER}
_SILENCE_TOKENS = ("", "__SILENCE__", "<SILENCE>")
_NUMBERED_LINE_PATTERN = re.compile(r"\s*(\d{1,9})\s(.*)")

NumberedLines = Iterable[tuple[int, str]]
Exchange = tuple[int, str, str]
"""The line number, the input text (personas or the first speaker's utterance), and the second speaker's reply."""


def read_parlai(lines: NumberedLines, source_name: object) -> Iterator[tuple[int, Dialogue]]:
    """Yield `(first_line_number, dialogue)` for each dialogue, with an empty id. Errors name `source_name`."""
    content_lines = (line for line in lines if not line[1].startswith("#"))
    if first_line := next(content_lines, None):
        iter_episodes = _iter_numbered_episodes if _NUMBERED_LINE_PATTERN.match(first_line[1]) else _iter_field_episodes
        for episode in iter_episodes(chain([first_line], content_lines), source_name):
            yield episode[0][0], _build_dialogue(episode)


def _iter_numbered_episodes(lines: NumberedLines, source_name: object) -> Iterator[list[Exchange]]:
    """Yield the exchanges of each episode in the numbered format, where the number 1 starts an episode."""
    episode: list[Exchange] = []
    for line_number, line in lines:
        match = _NUMBERED_LINE_PATTERN.match(line)
        if not match:
            raise BenchError(
                f"{source_name}, line {line_number}: it does not start with a number, as the preceding lines do."
            )
        if int(match[1]) == 1 and episode:
            yield episode
            episode = []
        if int(match[1]) != len(episode) + 1:
            raise BenchError(
                f"{source_name}, line {line_number}: numbered {match[1]}, where {len(episode) + 1} was expected. "
                "Number each dialogue's lines consecutively from 1."
            )
        text, tab, remainder = match[2].partition("\t")
        if not tab and not text.startswith(tuple(_SPEAKER_BY_PERSONA_PREFIX)):
            raise BenchError(
                f"{source_name}, line {line_number}: neither a persona nor an exchange. Put a tab after the first "
                "speaker's utterance."
            )
        episode.append((line_number, text, remainder.partition("\t")[0]))
    yield episode


def _iter_field_episodes(lines: NumberedLines, source_name: object) -> Iterator[list[Exchange]]:
    """Yield the exchanges of each episode in the `key:value` format, where `episode_done` ends an episode."""
    episode: list[Exchange] = []
    for index, (line_number, line) in enumerate(lines):
        fields = {key.strip(): value for key, _, value in (field.partition(":") for field in line.split("\t"))}
        if "text" not in fields and (index or "labels" in fields):
            raise BenchError(
                f"{source_name}, line {line_number} lacks `text:`. Start each line with it, and write a line break in "
                "an utterance as \\n."
            )
        if "text" not in fields:
            raise BenchError(
                f"{source_name}, line {line_number}: not ParlAI text, in which a line starts with a number or has a "
                "'text:' field. If the file is JSON Lines, name it *.jsonl; if it is a table, *.tsv."
            )
        reply = fields.get("labels", fields.get("eval_labels", "")).partition("|")[0]
        episode.append((line_number, _unescape_text(fields["text"]), _unescape_text(reply)))
        if fields.get("episode_done", "").strip().lower() in ("true", "1"):
            yield episode
            episode = []
    if episode:
        yield episode


def _unescape_text(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t").replace("__PIPE__", "|")


def _build_dialogue(episode: list[Exchange]) -> Dialogue:
    """Return `episode` as a dialogue with an empty id. Persona lines become personas; silence tokens are dropped."""
    personas: dict[str, list[str]] = {FIRST_SPEAKER: [], SECOND_SPEAKER: []}
    turns = []
    for _, input_text, reply in episode:
        utterance_lines = []
        for line in input_text.split("\n"):
            prefix, colon, sentence = line.partition(":")
            if persona_speaker := _SPEAKER_BY_PERSONA_PREFIX.get(prefix + colon):
                personas[persona_speaker].append(sentence.strip())
            else:
                utterance_lines.append(line)
        for speaker, text in (FIRST_SPEAKER, "\n".join(utterance_lines).strip()), (SECOND_SPEAKER, reply.strip()):
            if text.upper() not in _SILENCE_TOKENS:
                turns.append(Turn(speaker, text))
    return Dialogue("", tuple(turns), personas={speaker: tuple(texts) for speaker, texts in personas.items() if texts})
