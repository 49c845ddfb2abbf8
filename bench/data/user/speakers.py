"""Identifies the speakers in a user's dialogues, and selects those whose turns are scored."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from bench.data.corpus import Dialogue
from bench.data.readers.field_mapping import ParseDiagnostics, format_names
from bench.data.text.model_text import extract_answer, strip_model_markup
from bench.data.text.name_normalization import get_name_key
from bench.errors import BenchError

ALL_SPEAKERS = "all"
_ASSISTANT_ROLE = re.compile(r"assistant|(chat)?-?gpt[\w.-]*|model|ai|(chat)?bot|bing|bard|claude|gemini")
_SYSTEM_ROLE = re.compile(r"system|developer|observation|ipython|(tool|function)([_-](call|response|result)s?)?")
_USER_ROLES = ("user", "human")


def is_speaker_role(role: str) -> bool:
    """Return whether a chat log's messages with `role` are turns, as opposed to system or tool messages."""
    return not _SYSTEM_ROLE.fullmatch(get_name_key(role))


@lru_cache(maxsize=1024)
def is_assistant_role(role: str) -> bool:
    return bool(_ASSISTANT_ROLE.fullmatch(get_name_key(role)))


def remove_model_markup(dialogue: Dialogue, is_chat: bool) -> Dialogue:
    """Return `dialogue` without reasoning, tool calls and template tokens, and without turns that have nothing else.

    In a chat log, the assistant's Markdown is removed too.
    """
    turns = []
    for turn in dialogue.turns:
        text = turn.text
        if is_assistant_role(turn.speaker):
            text = extract_answer(text) if is_chat else strip_model_markup(text)
        elif is_chat and not strip_model_markup(text):  # Some templates give a tool's response the user's role.
            text = ""
        if text == turn.text.strip() or text is turn.text:
            turns.append(turn)
        elif text:
            turns.append(replace(turn, text=text))
    return replace(dialogue, turns=tuple(turns))


def remove_system_messages(
    dialogues: list[Dialogue], source_name: object, diagnostics: ParseDiagnostics
) -> list[Dialogue]:
    """Return the `dialogues` of a chat log without system prompts and tool messages. Errors name `source_name`."""
    is_speaker_by_role = {
        role: is_speaker_role(role)
        for role in Counter(turn.speaker for dialogue in dialogues for turn in dialogue.turns)
    }
    if all(is_speaker_by_role.values()):
        return dialogues
    if sum(is_speaker_by_role.values()) < 2 and not any(map(is_assistant_role, is_speaker_by_role)):
        raise BenchError(
            f"{source_name}: the roles are {format_names(is_speaker_by_role)}, "
            "and in a chat log a system message is not a "
            "turn. If the system is a speaker, call it 'assistant'."
        )
    diagnostics.add_notice("System messages, and those to and from tools, are not turns.")
    return [
        replace(dialogue, turns=tuple(turn for turn in dialogue.turns if is_speaker_by_role[turn.speaker]))
        for dialogue in dialogues
    ]


def select_scored_speakers(
    requested_speaker: str | None, dialogues: Sequence[Dialogue], source_name: object, diagnostics: ParseDiagnostics
) -> set[str]:
    """Return the speakers to score: `requested_speaker`, or else a chat log's assistant roles, or else all speakers."""
    turn_counts = Counter(turn.speaker for dialogue in dialogues for turn in dialogue.turns)
    speakers = {get_name_key(speaker): speaker for speaker, _ in turn_counts.most_common()}
    if requested_speaker is None:
        selected_speakers = [
            speaker for speaker in speakers.values() if diagnostics.is_chat and is_assistant_role(speaker)
        ]
        if selected_speakers:
            _require_known_assistants(dialogues, source_name)
        if not selected_speakers and "assistant" in speakers:
            diagnostics.add_notice(
                "Every speaker's turns are scored. To score the assistant's alone, add --speaker assistant."
            )
    elif requested_speaker != ALL_SPEAKERS and get_name_key(requested_speaker) in speakers:
        selected_speakers = [speakers[get_name_key(requested_speaker)]]
    elif get_name_key(requested_speaker) == ALL_SPEAKERS:
        selected_speakers = []
    else:
        raise BenchError(
            f"{source_name}: '{requested_speaker}' never speaks. "
            f"Give --speaker one of {format_names(speakers.values())}, "
            f"or '{ALL_SPEAKERS}'."
        )
    if selected_speakers:
        hint = f" To score every speaker's, add --speaker {ALL_SPEAKERS}." if requested_speaker is None else ""
        diagnostics.add_notice(f"Only the turns of {format_names(selected_speakers)} are scored.{hint}")
    return set(selected_speakers or turn_counts)


def _require_known_assistants(dialogues: Sequence[Dialogue], source_name: object) -> None:
    """Raise `BenchError` if the user of a dialogue talks only to an unknown role, whose turns would not be scored."""
    for dialogue in dialogues:
        roles = {turn.speaker for turn in dialogue.turns}
        unknown_roles = sorted(role for role in roles if get_name_key(role) not in _USER_ROLES)
        if 0 < len(unknown_roles) < len(roles) and not any(map(is_assistant_role, roles)):
            raise BenchError(
                f"{source_name}: in the dialogue '{dialogue.id}', the user talks to {format_names(unknown_roles)}. "
                "If that is an assistant, rename it to 'assistant'. Otherwise select the scored turns with --speaker."
            )
