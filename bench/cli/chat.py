"""`bench chat`: a conversation with a trained model in the terminal."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from bench.api.trained_model import TrainedModel
from bench.errors import BenchError
from bench.self_play.dialogue_state import DialogueState, mentions_topic
from bench.tasks import REPLY

HELP_TEXT = "Type a line to talk. /target TOPIC sets a target, /target drops it, /new starts again, and /quit ends."


@dataclass
class Chat:
    """The state of an interactive conversation between the user and a trained model."""

    trained_model: TrainedModel
    personas: Sequence[str]
    target: tuple[str, ...] = ()
    turns: list[dict[str, str]] = field(default_factory=list)
    selected_topic_ids: tuple[int, ...] = ()
    """The top conditioning topic of each reply since the target was last set."""

    def __post_init__(self) -> None:
        tagger = self.trained_model.checkpoint.tagger
        self.user, self.bot = tagger.speakers if tagger else ("user", "bot")

    def set_target(self, topic: str) -> str:
        """Set the target to `topic`, or clear it if `topic` is blank. Return a message on how the model uses it."""
        model, topic = self.trained_model.model, topic.strip()
        self.target, self.selected_topic_ids = (
            self._build_state([{"speaker": self.user, "text": topic}], [topic])[1] if topic else (),
            (),
        )
        if not self.target:
            return "There is no target."
        if not model.predicts_topics:
            target_usage = (
                "is given the target, but may ignore it" if self.trained_model.steering.mode == "told" else "ignores it"
            )
            return f"{model.name} chooses no topics, so it cannot be steered to '{self.target[0]}'. It {target_usage}."
        if self.trained_model.steering.mode == "told":
            return f"The target is '{self.target[0]}', and {model.name} receives it."
        return f"{model.name} was trained without targets, so it is steered to '{self.target[0]}' as in self-play."

    def process_message(self, text: str) -> Iterator[str]:
        """Append the user's `text` and the model's reply to `turns`, and yield the lines to print."""
        turns = [*self.turns, {"speaker": self.user, "text": text}]
        state = replace(self._build_state(turns)[0], reply_topics=self.selected_topic_ids)
        yield from self._check_target(text)
        reply, reply_topics = self.trained_model.generate_turn(state, self.target)
        self.turns, self.selected_topic_ids = (
            [*turns, {"speaker": self.bot, "text": reply}],
            (*self.selected_topic_ids, *reply_topics[:1]),
        )
        user_topics = ", ".join(state.dialogue.turns[-1].topics) or "none"
        yield f"  [your topics: {user_topics}" + (
            f"; chosen topic: {self.trained_model.topics[reply_topics[0]]}]" if reply_topics else "]"
        )
        yield f"{self.trained_model.model.name}> {' '.join(reply.split())}"
        yield from self._check_target(reply)

    def _check_target(self, text: str) -> Iterator[str]:
        """If `text` mentions the target, yield a notification and clear the target."""
        if self.target and mentions_topic(text, self.target[0], self.trained_model.language):
            yield f"  [the target '{self.target[0]}' is reached]"
            self.target = ()

    def _build_state(
        self, turns: list[dict[str, str]], target: Sequence[str] = ()
    ) -> tuple[DialogueState, tuple[str, ...]]:
        """Return the dialogue state for the model's turn after `turns`, and `target` in its canonical spelling."""
        conversation = {
            "turns": turns,
            "speaker": self.bot,
            "personas": {self.bot: list(self.personas)},
            "target": list(target),
        }
        return self.trained_model.parse_conversation(conversation)


def run_chat_loop(trained_model: TrainedModel, target: str | None, personas: Sequence[str]) -> None:
    """Process messages and slash commands from standard input until `/quit`, end of file or an interrupt."""
    record = trained_model.record
    if record.task != REPLY.name:
        raise BenchError(f"This run of {record.model} was trained for topics only. Run it with --tasks reply.")
    chat = Chat(trained_model, personas)
    target_messages = [chat.set_target(target)] if target else []
    print(
        f"{record.card.title}, trained on {record.data.title} in the {record.profile} profile.",
        HELP_TEXT,
        *target_messages,
        sep="\n",
    )
    for line in _iter_input_lines():
        command, _, argument = line.partition(" ")
        try:
            if command == "/quit":
                return
            if command == "/new":
                chat = Chat(trained_model, personas, chat.target)
                print("A new conversation.")
            elif command == "/target":
                print(chat.set_target(argument))
            elif command.startswith("/"):
                print(HELP_TEXT)
            else:
                print(*chat.process_message(line), sep="\n", flush=True)
        except BenchError as error:
            print(f"Error: {error}", file=sys.stderr)


def _iter_input_lines() -> Iterator[str]:
    """Yield the stripped, non-empty lines of standard input until end of file or an interrupt."""
    with suppress(ImportError):
        import readline  # noqa: F401 (The import enables line editing in `input`.)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if line := input("you> " if sys.stdin.isatty() else "").strip():
                yield line
